"""The one measure of how far a result is from the right one."""


def error(actual, expected):
    """The worst sample's relative L2 error; NaN fails every comparison."""
    actual, expected = (tensor.detach().cpu().double().flatten(1) for tensor in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
