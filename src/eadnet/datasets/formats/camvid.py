"""CamVid's 11 classes, for masks that hold their ids or the original 32 colors."""

import re
from dataclasses import replace
from pathlib import Path

from eadnet.datasets.classes.class_list import IGNORED, ClassEntry, ClassList
from eadnet.datasets.index import AnnotatedImage, DatasetIndex
from eadnet.datasets.problems import make_warning
from eadnet.model.colors import Color

CREDIT = "CamVid (Brostow, Fauqueur and Cipolla, University of Cambridge)"
LICENSE = "CC BY-NC 4.0"

# The 11 classes in order of id, and the 32 original classes that they group.
GROUPS: dict[str, dict[str, Color]] = {
    "sky": {"Sky": (128, 128, 128)},
    "building": {
        "Building": (128, 0, 0),
        "Archway": (192, 0, 128),
        "Bridge": (0, 128, 64),
        "Tunnel": (64, 0, 64),
        "Wall": (64, 192, 0),
    },
    "pole": {"Column_Pole": (192, 192, 128), "TrafficCone": (0, 0, 64)},
    "road": {
        "Road": (128, 64, 128),
        "LaneMkgsDriv": (128, 0, 192),
        "LaneMkgsNonDriv": (192, 0, 64),
    },
    "sidewalk": {
        "Sidewalk": (0, 0, 192),
        "ParkingBlock": (64, 192, 128),
        "RoadShoulder": (128, 128, 192),
    },
    "tree": {"Tree": (128, 128, 0), "VegetationMisc": (192, 192, 0)},
    "sign": {
        "SignSymbol": (192, 128, 128),
        "Misc_Text": (128, 128, 64),
        "TrafficLight": (0, 64, 64),
    },
    "fence": {"Fence": (64, 64, 128)},
    "car": {
        "Car": (64, 0, 128),
        "OtherMoving": (128, 64, 64),
        "SUVPickupTruck": (64, 128, 192),
        "Train": (192, 64, 128),
        "Truck_Bus": (192, 128, 192),
    },
    "pedestrian": {
        "Pedestrian": (64, 64, 0),
        "Animal": (64, 128, 64),
        "CartLuggagePram": (64, 0, 192),
        "Child": (192, 128, 64),
    },
    "bicyclist": {"Bicyclist": (0, 128, 192), "MotorcycleScooter": (192, 0, 192)},
    IGNORED: {"Void": (0, 0, 0)},
}

# The SegNet form stores ids, so its classes can be drawn in colors that stand out from a street.
_DISPLAY_COLORS = (
    *((70, 170, 255), (255, 150, 60), (255, 255, 255), (140, 70, 200), (245, 90, 200)),
    *((60, 200, 70), (255, 230, 0), (105, 105, 0), (0, 60, 255), (255, 20, 50), (0, 235, 215)),
    None,
)
_SEQUENCE_PATTERN = "0001TP|0006R0|0016E5|Seq05VD"


def apply_conventions(
    index: DatasetIndex, first_image: AnnotatedImage, user_classes: ClassList
) -> DatasetIndex:
    """Return `index` with CamVid's classes if it has one of CamVid's forms, or else unchanged."""
    mask_path, classes = Path(first_image.annotation.path), index.classes
    is_camvid = bool(re.match(_SEQUENCE_PATTERN, mask_path.name))
    if is_camvid:
        index = replace(index, credit=CREDIT, license=LICENSE)
    has_segnet_directories = re.fullmatch("(train|val|test)annot", mask_path.parent.name)
    if _is_camvid_color_list(classes):
        grouped = replace(classes, entries=_group_colors(classes), has_explicit_values=False)
        return replace(index, layout="CamVid, colour form", classes=grouped)
    if classes.entries:
        return index
    if is_camvid and mask_path.stem.endswith("_L"):
        id_entries = [ClassEntry(name, value) for value, name in enumerate(GROUPS)]
        classes = ClassList([*_group_colors(classes), *id_entries], "CamVid")
        return replace(index, layout="CamVid, colour form", classes=classes)
    if not has_segnet_directories:
        return index
    problems = list(index.problems)
    if not is_camvid and not user_classes.entries:
        message = "The directories are named as CamVid's, so its classes are assumed."
        problems.append(make_warning(f"{message} If yours differ, list them in classes.txt."))
    classes = _make_segnet_classes()
    return replace(index, layout="CamVid, SegNet form", classes=classes, problems=problems)


def _make_segnet_classes() -> ClassList:
    entries = [
        ClassEntry(name, value, color, "void" if name == IGNORED else "")
        for value, (name, color) in enumerate(zip(GROUPS, _DISPLAY_COLORS, strict=True))
    ]
    return ClassList([*entries, *_group_colors(ClassList())], "CamVid", is_assumed=True)


def _is_camvid_color_list(classes: ClassList) -> bool:
    """Any data set may have classes named Road and Sky, so a partial list needs CamVid's colors."""
    colors = {name.lower(): color for group in GROUPS.values() for name, color in group.items()}
    entries = classes.entries
    if not entries or not all(entry.color and entry.name.lower() in colors for entry in entries):
        return False
    return len(entries) == len(colors) or all(e.color == colors[e.name.lower()] for e in entries)


def _group_colors(classes: ClassList) -> list[ClassEntry]:
    """Return an entry for each original class, with the color that `classes` gives it, if any."""
    listed = {entry.name.lower(): entry for entry in classes.entries}
    entries = []
    for name, group in GROUPS.items():
        for original_name, color in group.items():
            entry = listed.get(original_name.lower(), ClassEntry(name, color=color))
            entries.append(replace(entry, name=name, original_name=original_name))
    return entries
