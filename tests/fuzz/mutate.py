"""Small changes to valid input, which get further into a parser than noise does."""

import copy
import math

INTEGERS = [0, 1, -1, 2, 3, 7, 64, 255, 256, 65536, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, 0.5, -0.5, 1e-45, 5e-324, 1e38, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "\n", "\0", "a", "7", "日本", "🙂", "\\", '"', "{}", "{0}", "%s", "{{", "(", "\ufffd", "x" * 300]
MARKUP = ["<think>", "</think>", "<tool_call>", "<|im_start|>", "<|im_end|>", "</parameter>", "<image>"]
ODD_JSON = [
    *INTEGERS,
    *FLOATS,
    *TEXTS,
    *MARKUP,
    10**30,
    10**400,
    "\ud800",
    None,
    True,
    False,
    [],
    {},
    [[]],
    [None],
    [{}],
]


def splice(rng, sequence, inserts):
    """Of bytes, a text or a list: cuts, repeats, inserts or replaces a stretch."""
    start = rng.randint(0, len(sequence))
    end = min(len(sequence), start + rng.choice([1, 1, 2, 4, 8, 30, len(sequence)]))
    stretch, new = sequence[start:end], rng.choice(inserts)
    middle = rng.choice([stretch[:0], stretch * rng.choice([2, 3, 9]), new + stretch, new])
    return sequence[:start] + middle + sequence[end:]


def places(value):
    """Each (container, key) within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def change_json(rng, body, donors):
    """Changes one place. `donors` are (key, value) pairs from other valid bodies."""
    container, key = rng.choice([*places(body)] or [(body, None)])
    name, donated = copy.deepcopy(rng.choice(donors))
    if key is None or (isinstance(container, dict) and rng.random() < 0.15):
        container[str(name)] = donated
        return
    old = container[key]
    alike = [each for each in ODD_JSON if type(each) is type(old)]
    match rng.randrange(8):
        case 0:
            del container[key]
        case 1:
            container[key] = rng.choice([[old], {str(name): old}, donated])
        case 2:
            container[key] = copy.deepcopy(rng.choice([value for each, value in donors if each == key] or [donated]))
        case 3 if isinstance(old, str):
            container[key] = splice(rng, old, TEXTS + MARKUP)
        case 3 if isinstance(old, list):
            container[key] = copy.deepcopy(splice(rng, old, [[donated]]))
        case 4 | 5:
            container[key] = copy.deepcopy(rng.choice(alike))
        case _:
            container[key] = copy.deepcopy(rng.choice(ODD_JSON))
