"""Readable names for the attributes and classes of the CUB, AwA and SUN archives."""

import re

from ..models.concept import Concept

# AwA's names that are run together, misspelt, or unclear without their group.
AWA_NAMES = {
    "toughskin": "tough skin",
    "longleg": "long legs",
    "longneck": "long neck",
    "chewteeth": "chewing teeth",
    "meatteeth": "meat-eating teeth",
    "buckteeth": "buck teeth",
    "strainteeth": "straining teeth",
    "flys": "flies",
    "muscle": "muscular",
    "quadrapedal": "quadrupedal",
    "hibernate": "hibernates",
    "agility": "agile",
    "newworld": "lives in the New World",
    "oldworld": "lives in the Old World",
    "coastal": "lives on the coast",
    "group": "lives in a group",
    "nestspot": "keeps a nest",
}
AWA_NAMES |= {food: f"eats {food}" for food in ("fish", "meat", "plankton", "vegetation", "insects")}
AWA_NAMES |= {place: f"lives in the {place}" for place in ("arctic", "desert", "bush", "forest", "jungle", "ocean")}
AWA_NAMES |= {place: f"lives in {place}" for place in ("fields", "mountains", "water")}
AWA_NAMES |= {place: f"lives in {place}s" for place in ("tree", "cave")}
AWA_NAMES |= {place: f"lives on the {place}" for place in ("plains", "ground")}


def cub_attribute(raw: str) -> Concept:
    """`has_wing_color::blue` becomes "blue wing"."""
    group, _, value = raw.removeprefix("has_").replace("_", " ").partition("::")
    value = value.replace("-wings", " wings").removesuffix(" pattern")
    if group == "bill length":
        name = f"bill {value.replace('the same', 'as long')}"
    elif group in ("tail shape", "wing shape"):
        name = value
    elif group in ("size", "shape", "primary color", "head pattern"):
        name = f"{value} {group}"
    else:
        name = f"{value} {group.rpartition(' ')[0] or group}"
    return Concept(name, f"a bird with {name}")


def awa_attribute(raw: str) -> Concept:
    name = AWA_NAMES.get(raw, raw)
    return Concept(name, f"an animal: {name}")


def sun_attribute(raw: str) -> Concept:
    name = re.sub(r"\s*/\s*", " or ", raw.strip())
    return Concept(name, f"a scene: {name}")


def class_name(folder: str) -> str:
    """Without CUB's number and SUN's initial, and with spaces for `_`, `+` and `/`."""
    return re.sub(r"[_+/]", " ", re.sub(r"^(\d{3}\.|[a-z]/)", "", folder))
