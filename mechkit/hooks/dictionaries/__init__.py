"""Sparse autoencoders, whose features stand in for a site's dimensions."""

from mechkit.hooks.dictionaries.dictionary import Dictionary
from mechkit.hooks.dictionaries.files import as_dictionary, load_sae
from mechkit.hooks.dictionaries.fit import DictionaryFit

__all__ = ["Dictionary", "DictionaryFit", "as_dictionary", "load_sae"]
