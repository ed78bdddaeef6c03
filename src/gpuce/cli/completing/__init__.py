"""Completion. At each Tab, a shell's script hands over the words so far, and the commands' own parsers say what fits.

A script that is generated from the parsers cannot do that: bash splits `sweep:12` and `--state=failed` into three
words each, and only gpuce knows where its options end and the program's begin.
"""
