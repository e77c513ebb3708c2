"""With this folder on PYTHONPATH, every Python process is the stand-in Mac of `stand_in.py`."""

import stand_in

stand_in.install()
