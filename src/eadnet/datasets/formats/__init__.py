"""Step 2: detect the format of a file tree, and read it into a DatasetIndex.

To add a format, write a module with `detect_format(context)` and `read_index(context)` and list it
in FORMATS. One that stores shapes in JSON or XML also needs a signature in `label_files`, and can
build on `shapes` and `raster`. Name it in `_make_no_labels_error` and in the help of `--layout`.
"""

import os
from dataclasses import replace
from pathlib import Path

from eadnet.datasets.classes.class_files import read_user_classes
from eadnet.datasets.classes.class_list import merge_class_lists
from eadnet.datasets.dataset import DataOptions
from eadnet.datasets.files import FileTree
from eadnet.datasets.formats import (
    cityscapes,
    coco,
    cvat,
    label_studio,
    labelme,
    masks,
    supervisely,
    ultralytics,
)
from eadnet.datasets.formats.label_files import classify_label_files
from eadnet.datasets.formats.pairing import pair_masks
from eadnet.datasets.index import DatasetIndex, ImportContext
from eadnet.errors import DataError, OptionError
from eadnet.media.formats import IMAGE_SUFFIXES

FORMATS = {
    "masks": masks,
    "cityscapes": cityscapes,
    "coco": coco,
    "cvat": cvat,
    "label-studio": label_studio,
    "labelme": labelme,
    "supervisely": supervisely,
    "ultralytics": ultralytics,
}


def read_format(
    tree: FileTree, options: DataOptions, yaml_file: Path | None, thread_count: int | None
) -> DatasetIndex:
    """Read `tree`, with the user's class list applied. `yaml_file` selects Ultralytics."""
    options = replace(
        options,
        images=_make_relative(options.images, tree.root),
        masks=_make_relative(options.masks, tree.root),
    )
    user_classes = read_user_classes(tree, options)
    label_files = classify_label_files(tree)
    context = ImportContext(tree, options, user_classes, label_files, yaml_file, thread_count)
    name = "ultralytics" if yaml_file else (options.layout or _detect_format(context)).lower()
    if name not in FORMATS:
        raise OptionError(f"layout must be one of {', '.join(FORMATS)}, not {options.layout!r}.")
    index: DatasetIndex = FORMATS[name].read_index(context)
    classes = merge_class_lists(index.classes, user_classes, is_shapes=bool(index.shape_names))
    class_files = [os.fspath(path) for path in (*index.classes.files, *user_classes.files)]
    return replace(index, classes=classes, used_files=[*index.used_files, *class_files])


def _make_relative(name: str | None, root: Path) -> str | None:
    """The shell may have completed a directory's name to its path."""
    if name and Path(name).is_dir() and root.absolute() in Path(name).absolute().parents:
        return Path(name).absolute().relative_to(root.absolute()).as_posix()
    return name


def _detect_format(context: ImportContext) -> str:
    names = [name for name, module in FORMATS.items() if module.detect_format(context)]
    # These exports contain what also looks like another format.
    if ultralytics.find_yaml_files(context.tree):
        names = [name for name in names if name not in ("masks", "cityscapes")]
    elif "cityscapes" in names:
        names = [name for name in names if name != "masks"]
    elif names == ["masks", "supervisely"] and masks.is_supervisely_export(context.tree):
        names = ["masks"]
    if len(names) > 1:
        choices = " or ".join(f"--layout {name}" for name in names)
        raise DataError(
            f"{context.tree.root}: it holds labels in more than one layout. Choose {choices}."
        )
    if not names and not pair_masks(context.tree, context.options).splits:
        raise _make_no_labels_error(context.tree)
    return names[0] if names else "masks"


def _make_no_labels_error(tree: FileTree) -> DataError:
    if tree.find_files(IMAGE_SUFFIXES):
        return DataError(
            f"{tree.root}: found images, but no masks, data.yaml, or COCO, CVAT, Label Studio, "
            "LabelMe or Supervisely labels. If there are masks, name their directory with --masks."
        )
    hint = " Give one zip file as DATA, or extract them all." if tree.find_files({".zip"}) else ""
    return DataError(f"{tree.root}: it holds no images.{hint}")
