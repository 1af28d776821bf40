"""Images with one mask each: plain directories, mmsegmentation, VOC, Roboflow and the like."""

import re
from dataclasses import replace
from pathlib import Path

from eadnet.datasets.classes.class_files import SUPERVISELY_FILE_NAME, read_tool_classes
from eadnet.datasets.classes.class_list import IGNORED, ClassEntry, ClassList
from eadnet.datasets.dataset import DataOptions
from eadnet.datasets.files import FileTree
from eadnet.datasets.formats import camvid
from eadnet.datasets.formats.pairing import has_masks, pair_masks
from eadnet.datasets.index import AnnotatedImage, DatasetIndex, ImportContext
from eadnet.datasets.mask_files import MaskFile
from eadnet.model.colors import Color

_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_VOC_VOID_COLOR = (224, 224, 192)
_VOC_CREDIT = "PASCAL Visual Object Classes (Everingham and others)"


def detect_format(context: ImportContext) -> bool:
    return has_masks(context.tree, context.options)


def is_supervisely_export(tree: FileTree) -> bool:
    return any(name == SUPERVISELY_FILE_NAME for _, name in tree.find_files({".json"}))


def read_index(context: ImportContext) -> DatasetIndex:
    tree = context.tree
    voc_options = _get_voc_options(tree, context.options)
    pairs = pair_masks(tree, voc_options or context.options)
    classes = read_tool_classes(tree)
    index = DatasetIndex(
        "Images and masks", pairs.splits, classes, pairs.problems, skip_reasons=pairs.skip_reasons
    )
    first_image = next((images[0] for images in pairs.splits.values()), None)
    if first_image is None:
        return index
    if voc_options:
        return _apply_voc_conventions(index, first_image)
    if Path(classes.origin).name.lower() == "_classes.csv":
        return _apply_roboflow_conventions(index)
    return camvid.apply_conventions(index, first_image, context.user_classes)


def _get_voc_options(tree: FileTree, options: DataOptions) -> DataOptions | None:
    """Return `options` with Pascal VOC's directories as the defaults, if `tree` has them."""
    names = {name.lower() for directory in tree.directories for name in directory}
    # LabelMe's older export has .npy files in SegmentationClass.
    masks = [name for name in ("segmentationclasspng", "segmentationclass") if name in names]
    if "jpegimages" not in names or not masks:
        return None
    return replace(options, images=options.images or "JPEGImages", masks=options.masks or masks[0])


def _apply_roboflow_conventions(index: DatasetIndex) -> DatasetIndex:
    splits = {
        name: [
            AnnotatedImage(image.image_file, MaskFile(image.annotation.path, is_roboflow=True))
            for image in images
        ]
        for name, images in index.splits.items()
    }
    return replace(index, layout="Roboflow masks", splits=splits)


def _apply_voc_conventions(index: DatasetIndex, first_image: AnnotatedImage) -> DatasetIndex:
    """Assume Pascal's classes only for Pascal's file names, since many tools use the layout."""
    classes = index.classes
    if not classes.entries and re.fullmatch(r"20\d\d_\d{6}", Path(first_image.image_file).stem):
        entries = [ClassEntry(name, i, _get_voc_color(i)) for i, name in enumerate(_VOC_CLASSES)]
        classes = ClassList(entries, "Pascal VOC", is_assumed=True)
        index = replace(index, credit=_VOC_CREDIT)
    if classes.entries and all(entry.color != _VOC_VOID_COLOR for entry in classes.entries):
        void_entry = ClassEntry(IGNORED, None, _VOC_VOID_COLOR, "void")
        classes = replace(classes, entries=(*classes.entries, void_entry))
    return replace(index, layout="Pascal VOC", classes=classes)


def _get_voc_color(class_id: int) -> Color:
    """VOC spreads the bits of the id over the high bits of red, green and blue in turn."""
    red, green, blue = (
        sum((class_id >> 3 * rank + channel & 1) << 7 - rank for rank in range(3))
        for channel in range(3)
    )
    return red, green, blue
