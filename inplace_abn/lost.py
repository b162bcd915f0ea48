"""The name that pickles of format 1 refer to."""


class Watch:
    """A placeholder for an attribute that InPlaceABN.__setstate__ discards."""
