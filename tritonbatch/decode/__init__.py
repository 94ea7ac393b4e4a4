"""Decoders for `tb.Input(decode=...)`.

A decoder is any function from a list of `bytes` to a list of as many values. For a bad element it
puts a `tb.RequestError` in that place, or raises one.
"""

from ._audio import audio
from ._image import image
from ._text import base64, json, text
from ._tokens import tokens

__all__ = ["audio", "base64", "image", "json", "text", "tokens"]
