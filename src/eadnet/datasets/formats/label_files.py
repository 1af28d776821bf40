"""Sorting JSON and XML files by the labeling tool that wrote them."""

from collections import defaultdict
from pathlib import Path

from eadnet.datasets.files import File, FileTree, get_suffix, wrap_parse_errors

_SIGNATURES = {
    ".json": (
        ("labelme", (b'"shapes"', b'"imagePath"')),
        ("labelme", (b'"shapes"', b'"shape_type"')),
        ("coco", (b'"images"', b'"file_name"')),
        ("coco", (b'"annotations"', b'"category_id"')),
        ("label-studio", (b'"data"', b'"result"', b'"value"')),
        ("label-studio", (b'"annotation_id"', b'"original_width"')),
        ("supervisely", (b'"objects"', b'"size"', b'"tags"')),
        ("supervisely", (b'"objects"', b'"classTitle"')),
    ),
    ".xml": (
        ("cvat", (b"<annotations", b"<image")),
        ("cvat", (b"<annotations", b"<track")),
        ("label-studio-config", (b"<View", b"<Label")),
    ),
}
"""By suffix: a format, and the byte strings that its files all contain. The first match counts."""

UNKNOWN_JSON = "unknown.json"


def classify_label_files(tree: FileTree) -> dict[str, list[File]]:
    """Return the files of each format. Nothing is parsed, so that damaged files are included."""
    files: dict[str, list[File]] = defaultdict(list)
    for directory, name in tree.find_files(_SIGNATURES):
        if name.endswith(("_gtFine_polygons.json", "_gtCoarse_polygons.json")):
            continue  # Cityscapes has gigabytes of these beside its masks.
        path, suffix = tree.get_path(directory, name), get_suffix(name)
        with wrap_parse_errors(path, "text"):
            content = Path(path).read_bytes().replace(b"\0", b"")  # UTF-16 also matches.
        matches = (key for key, words in _SIGNATURES[suffix] if all(w in content for w in words))
        files[next(matches, f"unknown{suffix}")].append((directory, name))
    return files
