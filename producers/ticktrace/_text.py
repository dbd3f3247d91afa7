"""Users' pickles of collectives name this module and its class, so neither may move."""


class Encoded(str):
    """Text that is JSON already, and is written as it is. Pickled collectives name this class."""
