"""Seeded damage. TICKTRACE_TEST_FUZZ multiplies the number of rounds."""

import os
import random

_EDGES = [
    0,
    1,
    2,
    0x7F,
    0x80,
    0xFF,
    0xFFFF,
    1 << 31,
    (1 << 32) - 1,
    1 << 62,
    1 << 63,
    (1 << 64) - 1,
]


def rounds(count):
    """A generator for each round, so that a failure can be repeated from its seed alone."""
    for seed in range(count * int(os.environ.get("TICKTRACE_TEST_FUZZ", 1))):
        print("seed", seed)
        yield random.Random(seed)


def number(chance):
    return chance.choice([*_EDGES, (1 << 63) - 1, chance.getrandbits(64), chance.randrange(12)])


def overwrite(chance, data, places=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, width = chance.choice(places or range(len(data))), chance.choice([1, 1, 4, 8])
        data[at : at + width] = number(chance).to_bytes(8, "little")[: min(width, len(data) - at)]
    return bytes(data)


def damage(chance, data):
    if not data or chance.random() < 0.2:
        at = chance.randint(0, len(data))
        return data[:at] + chance.randbytes(chance.randrange(4)) + data[at + chance.randrange(9) :]
    return overwrite(chance, data)
