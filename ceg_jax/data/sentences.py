"""Splitting a story into sentences, and recognising the same story in another spelling.

The rules are ours because general splitters suit stories badly: their long lists of abbreviations take "me." for Maine
and "no." for a number, or they hand an opening quotation mark to the sentence before.
"""

import re
import unicodedata
from collections.abc import Iterable

# Tokenised text sets its closers apart. A straight quotation mark that stands alone may open the next sentence.
_CLOSER = r"""["'\u201d\u2019»)\]]|\s++(?:'['\u201d]|[\u201d\u2019»)\]]|(?i:-r[rs]b-))(?!\S)|\s++["']\s*+\Z"""
_STOP = re.compile(rf"(?<![.!?…])(?P<mark>[.!?…]++)(?P<closers>(?:{_CLOSER})*+)\s+(?=\S)")
_QUOTATION = re.compile(
    r'(?:(?<!\w)"(?=\S)|(?<!\S)")[^"]*"(?!\w)|\u201c[^\u201c\u201d]*\u201d'
    r"|(?:``|(?<!\S)'')[^`]*?''|`[^`]*? '(?!\S)"  # as the Penn Treebank writes them
)
_SPEECH_TAG = re.compile(
    r"(?:[\w']+ ){0,3}(?:said|says|asks|cried|replied|(?:ask|shout|yell|scream|exclaim|answer|whisper|call)ed)\b"
)
_LAST_WORD = re.compile(r"[\w.'\u2019]*\Z")
_FIRST_WORD = re.compile(r"\W{0,8}(\w*)(\.?)")
_LETTERS_AND_DOTS = re.compile(r"(?:[^\W\d]\.)*[^\W\d]")  # "J", "U.S", "p.m"
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_LONGEST_ABBREVIATION = 12


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What follows these belongs to them.
_TITLES = _words("mr mrs ms mx prof sgt capt lt col rev mt vs e.g i.e")
# These end a sentence as often as not, so the next word decides.
_ABBREVIATIONS = _words("dr st jr sr ave blvd rd inc ltd co corp bros dept etc ft lb lbs oz approx ph.d")
_BEFORE_NUMBERS = _words("No Jan Feb Mar Apr Aug Sep Sept Oct Nov Dec")
_SENTENCE_STARTERS = _words(
    "A After All Although An And As At Because Before But By During Eventually Every Everyone Finally For Fortunately "
    "He Her His However I If In It Its Later Luckily My Next No Nobody Now On Once One Our Sadly She Since So Some "
    "Soon Suddenly That The Their Then There These They This Today Unfortunately We What When While Yesterday You"
)


def split_sentences(text: str) -> tuple[str, ...]:
    """Returns the sentences of English text, stripped. A quotation stays whole, however many sentences it holds."""
    quoted = {position for match in _QUOTATION.finditer(text) for position in range(match.start(), match.end())}
    curled = _QUOTATION.sub(lambda match: f"\u201c{match[0][1:-1]}\u201d", text)  # so that each mark shows its side
    stops = (stop for stop in _STOP.finditer(curled) if stop.end("closers") not in quoted)
    is_lower = text.islower()
    cuts = [stop.end() for stop in stops if _ends_sentence(text, stop, is_lower)]
    pieces = (text[start:end].strip() for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
    return tuple(filter(None, pieces))


def ends_with_stop(text: str) -> bool:
    return text.rstrip("\"'\u201d\u2019»)] ").endswith((".", "!", "?", "…"))


def text_key(sentences: Iterable[str]) -> str:
    """Returns what is left of a text without case, accents, spacing or punctuation, so that "do n't" equals "Don't"."""
    return _NOT_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", "".join(sentences)).casefold())


def _ends_sentence(text: str, stop: re.Match[str], is_lower: bool) -> bool:
    if stop["closers"] and is_lower:  # no capital can show where a sentence starts
        return stop["mark"] == "." or not _SPEECH_TAG.match(text, stop.end())
    if stop["mark"] != "." or stop["closers"]:
        # '"Why?" he asked' and 'It was... odd' carry on. Text typed all in lower case still splits at a bare ! or ?.
        may_carry_on = stop["closers"] or stop["mark"][-1] in ".…"
        return not (may_carry_on and text[stop.end()].islower())
    before = _LAST_WORD.search(text, max(0, stop.start() - _LONGEST_ABBREVIATION), stop.start())
    after = _FIRST_WORD.match(text, stop.end())
    assert before and after  # both patterns match the empty string
    word, (next_word, next_dot) = before[0].lstrip("'"), after.groups()
    if word.lower() in _TITLES:
        return False
    if word in _BEFORE_NUMBERS:
        return not next_word[:1].isdigit()
    if word == "I" or word.lower() in ("a.m", "p.m"):
        return not text[stop.end()].islower()
    if word.lower() in _ABBREVIATIONS or _LETTERS_AND_DOTS.fullmatch(word):
        return next_word.lower() in _TITLES or (next_word in _SENTENCE_STARTERS and not next_dot)
    return True
