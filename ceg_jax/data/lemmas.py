"""A word's dictionary form, by which it is found in a graph."""

import functools


@functools.lru_cache(maxsize=2**17)
def lemma(word: str) -> str:
    """Returns the lemma in lower case. It sees no context, so `left` and `rose` stay as they are."""
    import simplemma  # only the baselines that read a graph need it

    return simplemma.lemmatize(word.lower().replace("\u2019", "'"), "en").lower()
