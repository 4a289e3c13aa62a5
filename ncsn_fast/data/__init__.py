"""Reading sets of images, and writing pictures."""
