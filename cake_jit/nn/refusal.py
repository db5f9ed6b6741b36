"""How a recognizer declines a module."""


class Refusal(Exception):
    """Why a module is left alone, as the report words it."""
