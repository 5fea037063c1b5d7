"""Prints each shortcut's fingerprint under the installed torch and torchao, and whether it is recognised."""

from . import KNOWN, shortcuts

for shortcut in shortcuts(quantized=True):
    found = shortcut.fingerprint()
    print(shortcut.name, found, "on" if found in KNOWN.get(shortcut.name, ()) else "off")
