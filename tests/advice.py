"""Reads the advice in a message as a user would, so that a test can follow it."""

import re

# Advice starts a sentence with one of these verbs.
SENTENCE = re.compile(
    r"(?:(?<=\. )|(?<=: ))(?:Give|give|Use|Add|Leave|Declare|Try|Simulate|Cross-validate) .*?(?=\. |\.$)"
)
LEFT_OUT = re.compile(r"[Ll]eave (.*?) out")
FLAG = re.compile(r"--([a-z][a-z-]*)")
FLAG_AND_VALUE = re.compile(r"--([a-z][a-z-]*) (?!and |or |out\b|with |as |--)([^\s,]+)")


def remedies(message):
    """Each way out that the message names: its words, and the settings that it changes. None leaves a setting out."""
    ways = [way for sentence in SENTENCE.findall(message) for way in sentence.split(", or ")]
    return {way: _changes(way, message) for way in ways}


def followed(settings, changes):
    return {name: value for name, value in (settings | changes).items() if value is not None}


def _changes(way, message):
    changes = dict(FLAG_AND_VALUE.findall(way))
    for named in LEFT_OUT.findall(way):
        # "It" is the flag with which the message began.
        changes |= dict.fromkeys(FLAG.findall(message)[:1] if named == "it" else FLAG.findall(named))
    return {flag.replace("-", "_"): value for flag, value in changes.items()}
