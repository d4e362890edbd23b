"""Read the figures out of printed text, so that a test does not depend on the words around them."""

import re


def numbers_in(text):
    return [float(number.replace(",", "")) for number in re.findall(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?", text)]
