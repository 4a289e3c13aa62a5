"""Two pretend H100s, on which the host code that only a GPU reaches runs on a CPU.

`pytest --stand-in` installs them, for good, before any test is collected. They show mixed devices,
waits inside a capture and the order of calls. They show nothing of speed or of a kernel's code.
"""
