"""The three ways in which emulating a program can end early."""


class BadBlob(Exception):
    """The bytes are no Ethos-U program: they are cut short, or damaged."""


class IllegalProgram(Exception):
    """The program does something that has no defined result on the NPU."""


class NotModelled(Exception):
    """The program uses something that the emulator does not model. The message names it, as a noun phrase."""
