"""What differs by device. A device is one module here, and one line in ``machine.DEVICES``."""
