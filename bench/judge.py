"""Compare samples with Fashion-MNIST's test set, in the features of a small classifier."""

import torch
import torch.nn.functional as F
from torch import nn

import ncsn_fast
from ncsn_fast.data.arrays import read_array

EPOCHS, BATCH, NEIGHBOURS = 2, 128, 3


def read_split(folder, name):
    images = torch.tensor(read_array(folder / f"{name}-images-idx3-ubyte.gz"))[:, None] / 255
    return images, torch.tensor(read_array(folder / f"{name}-labels-idx1-ubyte.gz")).long()


def make_classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)


def fit(classifier, images, labels):
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.Adam(classifier.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for part in batches:
        optimizer.zero_grad()
        F.cross_entropy(classifier(images[part]), labels[part]).backward()
        optimizer.step()
        schedule.step()


def coverage(points, by):
    """The share of points in the k-th neighbour's ball round one of `by` (arXiv:1904.06991)."""
    radii = torch.cat(
        [torch.cdist(part, by).kthvalue(NEIGHBOURS + 1).values for part in by.split(1000)]
    )
    return (torch.cdist(points, by) <= radii).any(1).float().mean().item()


class Judge:
    def __init__(self, data_folder, weights_path):
        self.training, training_labels = read_split(data_folder, "train")
        test, labels = read_split(data_folder, "t10k")
        self.classifier = make_classifier()
        if not weights_path.exists():
            fit(self.classifier, self.training, training_labels)
            torch.save(self.classifier.state_dict(), weights_path)
        self.classifier.load_state_dict(torch.load(weights_path))
        self.real = self.features(test)
        self.accuracy = (self.classifier[-1](self.real).argmax(1) == labels).float().mean().item()

    @torch.no_grad()
    def features(self, images):
        return torch.cat([self.classifier[:-1](part) for part in images.split(250)])

    def __call__(self, images):
        found = self.features(images)
        as_images = (features[:, None] for features in (found, self.real))
        scores = ncsn_fast.evaluate(
            *as_images, features=nn.Identity(), batch_size=1000, progress=False
        )
        return {
            "frechet": scores["frechet_distance"],
            "kernel": scores["kernel_distance"],
            "precision": coverage(found, by=self.real),
            "recall": coverage(self.real, by=found),
        }
