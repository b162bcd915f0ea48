"""What the three operator packages share: the loader, the backend choice and the toolchain.

This file imports nothing, because the build reads it before torch is at hand.
"""

__version__ = "0.2.0"
