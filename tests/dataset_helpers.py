"""One drawn data set, written as each labeling tool would export it."""

import base64
import io
import json
import subprocess
import sys
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from eadnet.datasets import open_dataset

NAMES = ("background", "road", "car", "tree")
COLORS = np.array([(0, 0, 0), (128, 64, 128), (64, 0, 128), (128, 128, 0)], np.uint8)


@dataclass(frozen=True)
class Frame:
    """Boxes are (class id, left, top, right, bottom), drawn in order. Right and bottom exclude."""

    split: str
    stem: str
    size_hw: tuple
    boxes: tuple

    @property
    def labels(self):
        labels = np.zeros(self.size_hw, np.uint8)
        for label, left, top, right, bottom in self.boxes:
            labels[top:bottom, left:right] = label
        return labels

    @property
    def image(self):
        return make_image(zlib.crc32(self.stem.encode()), self.size_hw)


def make_image(seed, size_hw=(40, 60)):
    """Return a smooth random RGB image, which is no copy of that for any other seed."""
    grid = np.random.default_rng(seed).integers(0, 256, (10, 10, 3), np.uint8)
    return np.asarray(Image.fromarray(grid).resize(size_hw[::-1], Image.Resampling.BILINEAR))


def format_problems(problems):
    return "\n".join(" ".join((problem.message, *problem.files)) for problem in problems)


def get_stems_by_split(root, **options):
    splits = open_dataset(root, **options).splits
    return {name: {sample.image_path.stem for sample in splits[name]} for name in splits}


def make_frames(count=3, splits=("train", "val", "test")):
    return [
        Frame(
            splits[index % len(splits)],
            f"shot{index}",
            (40, 56),
            ((1, 2, 2, 40, 36), (2, 5 + index % 9, 6, 25, 20), (3, 44, 4, 54, 16)),
        )
        for index in range(count)
    ]


def save(path, content, palette=None, **options):
    """Write an array as an image, or text as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
        return path
    image = Image.fromarray(content)
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes().ljust(768, b"\0"))
    image.save(path, **options)
    return path


def stripes(*values, dtype=np.uint8):
    """A 40x60 mask with a vertical stripe of each value or color."""
    return np.array(values, dtype)[np.tile(np.arange(60) * len(values) // 60, (40, 1))]


def write_mask_dataset(root, *masks, classes=None, **options):
    """Write the simplest layout, with images 0.png, 1.png and so on."""
    for index, mask in enumerate(masks):
        save(root / f"images/{index}.png", np.full((*mask.shape[:2], 3), 90, np.uint8))
        save(root / f"masks/{index}.png", mask, **options)
    if classes is not None:
        save(root / "classes.txt", classes)
    return root


def read_labels_by_stem(dataset):
    return {sample.image_path.stem: sample.read_labels() for sample in dataset.samples(["all"])}


def read_top_row_classes(root, stem="0", **options):
    """Return the classes along the top row of an image, with None for ignored pixels."""
    dataset = open_dataset(root, **options)
    row = read_labels_by_stem(dataset)[stem][0]
    return [dict(enumerate(dataset.classes)).get(i) for i in row[np.diff(row, prepend=-1) != 0]]


def run_cli(*arguments, before=""):
    code = f"{before}\nfrom eadnet.cli import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def _make_mask_writer(image, mask, lists=None, *, color=False, palette=None):
    def write(root, frames):
        for frame in frames:
            names = {"split": frame.split, "stem": frame.stem}
            names["rf"] = frame.split.replace("val", "valid")
            names["long"] = {"train": "training", "val": "validation"}.get(frame.split, "test")
            save(root / image.format(**names), frame.image)
            labels = COLORS[frame.labels] if color else frame.labels
            save(root / mask.format(**names), labels, palette)
            for file, text in (lists or {"classes.txt": "\n".join(NAMES)}).items():
                save(root / file.format(**names), text)

    return write


def _format_rows(form, header=""):
    rows = (form.format(i, NAMES[i], *COLORS[i]) for i in range(len(NAMES)))
    return header + "\n".join(rows) + "\n"


def _add_split_lists(write, directory):
    def write_with_lists(root, frames):
        write(root, frames)
        for split in {frame.split for frame in frames}:
            stems = (frame.stem for frame in frames if frame.split == split)
            save(root / directory / f"{split}.txt", "\n".join(stems))

    return write_with_lists


def get_corners(box):
    _, left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def _encode_run_lengths(mask):
    flat = mask.ravel("F")
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    return np.diff([0, *edges, flat.size]).tolist()


def _list_coco_shapes(frame, form):
    from pycocotools import mask as tools

    if form == "polygon":
        return [(box[0], [get_corners(box)]) for box in frame.boxes]
    masks = {int(i): frame.labels == i for i in np.unique(frame.labels) if i}
    codes = {i: {"size": list(m.shape), "counts": _encode_run_lengths(m)} for i, m in masks.items()}
    if form == "compressed":
        for code in codes.values():
            code["counts"] = tools.frPyObjects(code, *frame.size_hw)["counts"].decode()
    return list(codes.items())


def _make_coco_writer(form, image, file, *, parent=False):
    def write(root, frames):
        categories = [
            {"id": 10 * i, "name": n, "supercategory": "set"} for i, n in enumerate(NAMES)
        ]
        categories[0] = {"id": 0, "name": "set", "supercategory": "none"}
        for split in {frame.split for frame in frames}:
            content = {"images": [], "annotations": [], "categories": categories[not parent :]}
            for number, frame in enumerate(f for f in frames if f.split == split):
                name = save(root / image.format(split=split, stem=frame.stem), frame.image).name
                height, width = frame.size_hw
                entry = {"id": number, "file_name": name, "height": height, "width": width}
                content["images"].append(entry)
                for label, shape in _list_coco_shapes(frame, form):
                    entry = {"image_id": number, "category_id": 10 * label, "segmentation": shape}
                    content["annotations"].append(entry | {"iscrowd": int(form == "counts")})
            save(root / file.format(split=split), json.dumps(content))

    return write


def write_labelme_file(path, shapes, size_hw=(40, 60)):
    """`shapes` are (label, type, points), with a boolean array after the points of a mask."""
    entries = []
    for label, kind, points, *patch in shapes:
        entries.append({"label": label, "shape_type": kind, "points": points})
        if patch:
            entries[-1]["mask"] = base64.b64encode(encode_png(patch[0].astype(np.uint8))).decode()
    image = save(path.with_suffix(".png"), np.zeros((*size_hw, 3), np.uint8))
    content = {"shapes": entries, "imagePath": f"..\\old\\{image.name}", "imageData": None}
    save(path, json.dumps(content | {"imageHeight": size_hw[0], "imageWidth": size_hw[1]}))


def _write_labelme(root, frames):
    for frame in frames:
        shapes = [
            (NAMES[box[0]], "polygon", np.reshape(get_corners(box), (4, 2)).tolist())
            for box in frame.boxes
        ]
        write_labelme_file(root / frame.split / f"{frame.stem}.json", shapes, frame.size_hw)
    save(root / "labels.txt", "\n".join(("__ignore__", "_background_", *NAMES[1:])))


def _make_yolo_writer(image, paths):
    def write(root, frames):
        for frame in frames:
            name = image.format(split=frame.split, stem=frame.stem)
            save(root / f"{name}.jpg", frame.image)
            scale = frame.size_hw[::-1] * 4
            rows = (
                [b[0] - 1, *np.divide(get_corners(b), scale).round(6)] for b in frame.boxes[::-1]
            )
            text = "\n".join(" ".join(map(str, row)) for row in rows)
            save(root / f"{name.replace('images', 'labels')}.txt", text)
        splits = {frame.split: paths.format(split=frame.split) for frame in frames}
        save(root / "data.yaml", yaml.dump({**splits, "nc": 3, "names": list(NAMES[1:])}))

    return write


def _write_yolo_masks(root, frames):
    for frame in frames:
        save(root / f"images/{frame.split}/{frame.stem}.jpg", frame.image)
        save(root / f"ann/{frame.split}/{frame.stem}.png", 9 - frame.labels)
    content = {frame.split: f"images/{frame.split}" for frame in frames}
    content |= {"path": ".", "masks_dir": "ann", "names": dict(enumerate(NAMES))}
    mapping = {9 - label: label for label in range(4)} | {0: "ignore_label"}
    save(root / "data.yaml", yaml.dump(content | {"label_mapping": mapping}))


def encode_brush(mask, color=(255, 255, 255)):
    """Return Label Studio's RLE of an RGBA mask. Short runs are stored as literal bytes."""
    flat = (mask[..., None] * np.array([*color, 255], np.uint8)).ravel()
    bits, literals = [f"{len(flat):032b}00111", "0010001101111111"], []
    starts = np.flatnonzero(np.diff(flat.astype(int), prepend=-1, append=-1))
    for start, length in zip(starts[:-1].tolist(), np.diff(starts).tolist(), strict=True):
        if length < 8:
            literals += flat[start : start + length].tolist()
        if literals and (length >= 8 or start + length == len(flat)):
            bits += [f"011{len(literals) - 1:016b}", *(f"{byte:08b}" for byte in literals)]
            literals = []
        for offset in range(0, length if length >= 8 else 0, 1 << 16):
            bits.append(f"111{min(1 << 16, length - offset) - 1:016b}{flat[start]:08b}")
    return np.packbits(np.frombuffer("".join(bits).encode(), np.uint8) - ord("0")).tolist()


def encode_png(array, **options):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def _list_masks(frame):
    return [(NAMES[i], frame.labels == i) for i in np.unique(frame.labels) if i]


def _write_cvat(root, frames, *, as_masks):
    document = ElementTree.Element("annotations")
    document.append(ElementTree.XML("<meta><project><labels/></project></meta>"))
    for name in NAMES[1:]:
        document.find(".//labels").append(ElementTree.XML(f"<label><name>{name}</name></label>"))
    for frame in frames:
        subset = frame.split.replace("val", "validation").title()
        save(root / f"images/{subset}/{frame.stem}.png", frame.image)
        size = {"height": str(frame.size_hw[0]), "width": str(frame.size_hw[1])}
        add = ElementTree.SubElement
        image = add(document, "image", size, name=f"{frame.stem}.png", subset=subset)
        for name, mask in _list_masks(frame) if as_masks else ():
            rle = ", ".join(map(str, _encode_run_lengths(mask.T)))
            add(image, "mask", size, label=name, rle=rle, left="0", top="0")
        for z_order, box in [] if as_masks else reversed(list(enumerate(frame.boxes))):
            points = ";".join(f"{x},{y}" for x, y in np.reshape(get_corners(box), (4, 2)))
            add(image, "polygon", label=NAMES[box[0]], points=points, z_order=str(z_order))
    ElementTree.ElementTree(document).write(root / "annotations.xml", "utf-8", True)


def _write_label_studio(root, frames, *, as_masks):
    for split in {frame.split for frame in frames}:
        tasks = []
        for frame in (frame for frame in frames if frame.split == split):
            save(root / f"images/{frame.stem}.png", frame.image)
            scale = 100 / np.array(frame.size_hw[::-1])
            polygons = [
                (NAMES[b[0]], np.reshape(get_corners(b), (4, 2)) * scale) for b in frame.boxes
            ]
            values = [{"polygonlabels": [name], "points": p.tolist()} for name, p in polygons]
            if as_masks:
                masks = _list_masks(frame)
                values = [{"brushlabels": [n], "rle": encode_brush(m, (9, 0, 7))} for n, m in masks]
            size = {"original_height": frame.size_hw[0], "original_width": frame.size_hw[1]}
            url = f"/data/upload/1/0a1b2c3d-{quote(frame.stem)}.png"
            results = [size | {"value": value} for value in values]
            tasks.append({"data": {"image": url}, "annotations": [{"result": results}]})
        save(root / f"project-{split}.json", json.dumps(tasks))
    labels = "".join(f'<Label value="{name}"/>' for name in NAMES[1:])
    save(root / "config.xml", f"<View><BrushLabels>{labels}</BrushLabels></View>")


def _write_supervisely(root, frames):
    classes = [{"title": name, "shape": "bitmap", "color": "#102030"} for name in NAMES[1:]]
    save(root / "meta.json", json.dumps({"classes": classes, "tags": []}))
    for frame in frames:
        objects = []
        for name, mask in _list_masks(frame):
            png = encode_png(mask[1:, 2:].astype(np.uint8), transparency=0)
            bitmap = {"origin": [2, 1], "data": base64.b64encode(zlib.compress(png)).decode()}
            objects.append({"classTitle": name, "geometryType": "bitmap", "bitmap": bitmap})
        size = {"height": frame.size_hw[0], "width": frame.size_hw[1]}
        content = {"size": size, "tags": [], "objects": objects}
        save(root / f"{frame.split}/img/{frame.stem}.jpg", frame.image)
        save(root / f"{frame.split}/ann/{frame.stem}.jpg.json", json.dumps(content))


def _make_public_writer(image, mask, values, lists=None):
    """A layout with classes of its own, of which `values` stand for NAMES."""

    def write(root, frames):
        for frame in frames:
            names = {"split": frame.split, "stem": frame.stem}
            save(root / image.format(**names), frame.image)
            save(root / mask.format(**names), np.array(values, np.uint8)[frame.labels])
        for file, text in (lists or {}).items():
            save(root / file, text)

    return write


_VOC = ("JPEGImages/{stem}.jpg", "SegmentationClass/{stem}.png")
_LABELMAP = {"labelmap.txt": _format_rows("{1}:{2},{3},{4}::", "# label:color_rgb:parts:actions\n")}
_CAMVID_COLORS = "128 128 128\tSky\n128 0 192\tLaneMkgsDriv\n192 64 128\tTrain\n128 128 0\t\tTree"

EXACT = {
    "splits above": _make_mask_writer("{split}/images/{stem}.jpg", "{split}/masks/{stem}_gt.png"),
    "splits below": _make_mask_writer("images/{split}/{stem}.jpg", "masks/{split}/{stem}_mask.png"),
    "masks in one directory": _make_mask_writer("images/{split}/{stem}.jpg", "labels/{stem}.bmp"),
    "mmsegmentation": _make_mask_writer("img_dir/{split}/{stem}.png", "ann_dir/{split}/{stem}.png"),
    "ade": _make_mask_writer(
        "set/images/{long}/a/{stem}.JPG", "set/annotations/{long}/a/{stem}.png"
    ),
    "split lists": _add_split_lists(
        _make_mask_writer("images/{stem}.jpg", "labels/{stem}.png"), "splits"
    ),
    "colors": _make_mask_writer(
        "{split}/{stem}.png",
        "{split}_labels/{stem}_L.png",
        {"class_dict.csv": _format_rows("{1},{2},{3},{4}", "name,r,g,b\n")},
        color=True,
    ),
    "voc": _add_split_lists(
        _make_mask_writer(*_VOC, palette=COLORS[::-1]), "ImageSets/Segmentation"
    ),
    "cvat": _add_split_lists(
        _make_mask_writer(*_VOC, _LABELMAP, color=True), "ImageSets/Segmentation"
    ),
    "roboflow": _make_mask_writer(
        "{rf}/{stem}.rf.1a.jpg",
        "{rf}/{stem}.rf.1a_mask.png",
        {"{rf}/_classes.csv": _format_rows("{0}, {1}", "Pixel Value, Class\n")},
    ),
    "coco polygons": _make_coco_writer(
        "polygon", "{split}/{stem}.jpg", "{split}/_annotations.coco.json", parent=True
    ),
    "coco counts": _make_coco_writer(
        "counts", "images/{stem}.jpg", "annotations/instances_{split}.json"
    ),
    "coco compressed": _make_coco_writer(
        "compressed", "{split}2017/{stem}.jpg", "annotations/instances_{split}2017.json"
    ),
    "ultralytics masks": _write_yolo_masks,
    "cvat polygons": partial(_write_cvat, as_masks=False),
    "cvat masks": partial(_write_cvat, as_masks=True),
    "label studio polygons": partial(_write_label_studio, as_masks=False),
    "label studio brushes": partial(_write_label_studio, as_masks=True),
    "supervisely": _write_supervisely,
}
OUTLINED = {
    "labelme": _write_labelme,
    "ultralytics": _make_yolo_writer("images/{split}/{stem}", "images/{split}"),
    "roboflow yolo": _make_yolo_writer("{split}/images/{stem}", "../{split}/images"),
}
PUBLIC = {
    "segnet": _make_public_writer(
        "{split}/{stem}.png",
        "{split}annot/{stem}.png",
        (0, 3, 8, 5),
        {"train.txt": "/SegNet/CamVid/train/x.png /SegNet/CamVid/trainannot/x.png"},
    ),
    "camvid colors": _add_split_lists(
        _make_public_writer(
            "701_StillsRaw_full/{stem}.png",
            "LabeledApproved_full/{stem}_L.png",
            ((128, 128, 128), (128, 0, 192), (192, 64, 128), (128, 128, 0)),
            {"label_colors.txt": _CAMVID_COLORS},
        ),
        "",
    ),
    "cityscapes": _make_public_writer(
        "leftImg8bit_trainvaltest/leftImg8bit/{split}/ulm/{stem}_leftImg8bit.png",
        "gtFine_trainvaltest/gtFine/{split}/ulm/{stem}_gtFine_labelIds.png",
        (23, 7, 26, 21),
    ),
}
LAYOUTS = EXACT | OUTLINED | PUBLIC


def export_dataset(layout, root, frames=None):
    LAYOUTS[layout](Path(root), frames or make_frames())
    return Path(root)
