"""Pairing images with masks: first their directories, and then their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from eadnet.datasets.dataset import DataOptions
from eadnet.datasets.files import (
    Directory,
    File,
    FileTree,
    PathInfo,
    get_common_prefix,
    get_stem,
    get_suffix,
    parse_directory,
)
from eadnet.datasets.image_index import normalize_file_name
from eadnet.datasets.index import AnnotatedImage
from eadnet.datasets.mask_files import MaskFile
from eadnet.datasets.problems import Problem, group_problems, make_error, make_warning
from eadnet.errors import DataError
from eadnet.media.formats import IMAGE_SUFFIXES

Files = dict[Directory, list[str]]
_NameRule = tuple[Callable[[str], str], Callable[[str], str]]
"""Functions that reduce an image's name and its mask's name to the same key."""

_MASK_WORD = "masks?|gt|labels?|labelids|seg|segmentation|annotation|ann|groundtruth"
_MASK_TAG = re.compile(rf"[-_. ]({_MASK_WORD}|l|m|p)$|^({_MASK_WORD})[-_ ]?(?![a-z])", re.I)
_IMAGE_TAG = re.compile(r"[-_. ](image|img|sat|rgb)$|^(image|img|rgb)[-_ ]?(?![a-z])", re.I)
_LAST_WORD = re.compile(r"[-_. ][^-_. ]*$")
_PREVIEW_DIRECTORY = re.compile(
    r"instances?|segmentationobject\w*|"
    r"(masks?|labels?|semantic|segmentation(class)?)[-_ ]?"
    r"(human|instances?|rgb|colou?r|vis|viz|visuali[sz]ation|previews?|overlays?)",
    re.I,
)
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")


@dataclass
class Pairs:
    splits: dict[str | None, list[AnnotatedImage]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    skip_reasons: dict[str, str] = field(default_factory=dict)


@dataclass
class _FileSet:
    images: Files = field(default_factory=dict)
    masks: Files = field(default_factory=dict)


def has_masks(tree: FileTree, options: DataOptions) -> bool:
    """Return whether a directory's name or a known tag marks some images as masks."""
    files = _assign_roles(tree, DataOptions(masks=options.masks), {})
    return bool(files.images and files.masks)


def pair_masks(tree: FileTree, options: DataOptions) -> Pairs:
    """Pair each image with its mask. Raises DataError if a file has two possible partners."""
    pairs = Pairs()
    files = _assign_roles(tree, options, pairs.skip_reasons)
    if not files.masks:
        files = _separate_sibling_masks(files.images)
    masks: dict[File, File] = {}
    for group in _group_directories(files, options):
        masks |= _pair_names(tree, group)
    for image, mask in masks.items():
        split = parse_directory(image[0]).split or parse_directory(mask[0]).split
        pair = AnnotatedImage(tree.get_path(*image), MaskFile(tree.get_path(*mask)))
        pairs.splits.setdefault(split, []).append(pair)
    paired = {*masks, *masks.values()}
    for problem, candidates in (
        (make_warning("Images that have no mask are left out"), files.images),
        (make_error("Masks that have no image"), files.masks),
    ):
        paths = (tree.get_path(*file) for file in _iterate_files(candidates) if file not in paired)
        pairs.problems += group_problems(problem, paths)
    return pairs


def _iterate_files(files: Files) -> Iterator[File]:
    return ((directory, name) for directory, names in files.items() for name in names)


def _assign_roles(tree: FileTree, options: DataOptions, skip_reasons: dict[str, str]) -> _FileSet:
    """Sort the image files into images and masks, and record why the others are neither."""
    listed: Files = defaultdict(list)
    for directory, name in tree.find_files(IMAGE_SUFFIXES):
        listed[directory].append(name)
    roles = {d: parse_directory(d, options.images, options.masks).role for d in listed}
    previews = {d for d in listed if any(map(_PREVIEW_DIRECTORY.fullmatch, d))}
    has_mask_directories = any(roles[d] == "mask" for d in listed if d not in previews)
    files = _FileSet()
    for directory, names in listed.items():
        role, reason = roles[directory], ""
        is_other_mask = options.masks and parse_directory(directory).role == "mask"
        if directory in previews and has_mask_directories and role != "image":
            reason = "Previews or instance masks, beside the class masks"
        elif role == "mask":
            files.masks[directory] = names
        elif role != "image" and (options.images or is_other_mask):
            reason = "Not selected by --images or --masks"
        else:
            tagged = set() if options.masks else _find_tagged_masks(names, has_mask_directories)
            _add_directory(files, directory, names, tagged)
        skip_reasons |= {tree.get_path(directory, name): reason for name in names if reason}
    return files


def _add_directory(
    files: _FileSet, directory: Directory, names: list[str], masks: set[str]
) -> None:
    if masks:
        files.masks[directory] = sorted(masks)
    if len(masks) < len(names):
        files.images[directory] = [name for name in names if name not in masks]


def get_untagged_stem(name: str) -> str:
    """Return the normalized stem of an image's name, without a tag such as `_img`."""
    return normalize_file_name(_IMAGE_TAG.sub("", get_stem(name)))


def _get_untagged_mask_stem(name: str) -> str:
    return normalize_file_name(_IMAGE_TAG.sub("", _MASK_TAG.sub("", get_stem(name))))


def _find_tagged_masks(names: list[str], requires_image: bool) -> set[str]:
    """A tag alone may mislead, as in `face_mask.jpg` or `stereo_L.png`."""
    tagged = {name for name in names if _MASK_TAG.search(get_stem(name))}
    stems = {get_untagged_stem(name) for name in names if name not in tagged} if tagged else set()
    with_image = {name for name in tagged if _get_untagged_mask_stem(name) in stems}
    if requires_image:
        return with_image
    lossless = {name for name in tagged if get_suffix(name) not in _LOSSY_SUFFIXES}
    return with_image | lossless if with_image or len(tagged) == len(names) else set()


def _separate_sibling_masks(images: Files) -> _FileSet:
    """Find masks that no known word marks: `X.png` beside `X.jpg`, or `X_anything.png`."""
    files = _FileSet()
    for directory, names in images.items():
        lossless = {name for name in names if get_suffix(name) not in _LOSSY_SUFFIXES}
        lossy_stems = {get_stem(name) for name in names if name not in lossless}
        masks = {name for name in lossless if get_stem(name) in lossy_stems}
        if 3 * len(masks) <= len(names):
            masks = _find_suffixed_masks(names, lossless)
        _add_directory(files, directory, names, masks)
    return files


def _find_suffixed_masks(names: list[str], lossless: set[str]) -> set[str]:
    """Return the files with the one suffix that extends the stems of most other files."""
    stems = {get_untagged_stem(name) for name in names}
    suffixes = {
        name: match[0]
        for name in lossless
        if (match := _LAST_WORD.search(stem := get_untagged_stem(name)))
        and stem[: match.start()] in stems
    }
    for suffix, count in Counter(suffixes.values()).most_common(1):
        if 3 * count > len(names):
            return {name for name in lossless if get_untagged_stem(name).endswith(suffix)}
    return set()


def _group_directories(files: _FileSet, options: DataOptions) -> list[_FileSet]:
    """Return the sets of directories whose files may pair. Each directory is in at most one."""

    def parse(directory: Directory) -> PathInfo:
        return parse_directory(directory, options.images, options.masks)

    def get_parallel_keys(directory: Directory, is_mask: bool) -> Iterable[Hashable]:
        """Match paths that differ only in the name that marks the masks: `left/a`, `masks/a`."""
        depths = list(range(len(directory)))
        if is_mask:
            depths = [d for d in depths if parse(directory[: d + 1]).role == "mask"][:1]
        return ((parse(directory).split, directory[:d], directory[d + 1 :]) for d in depths)

    remaining = _FileSet(dict(files.images), dict(files.masks))
    groups = _extract_groups(remaining, lambda d, _: [(parse(d).split, parse(d).group)])
    groups += _extract_groups(remaining, get_parallel_keys)
    if not groups:  # As with images/train and images/val beside one masks directory.
        groups = _extract_groups(remaining, lambda d, _: [parse(d).group])
    return groups or [remaining]


def _extract_groups(
    remaining: _FileSet, get_keys: Callable[[Directory, bool], Iterable[Hashable]]
) -> list[_FileSet]:
    """Remove and return the directories of each key that both images and masks have."""
    by_key: dict[Hashable, _FileSet] = defaultdict(_FileSet)
    for directory, names in remaining.masks.items():
        for key in get_keys(directory, True):
            by_key[key].masks[directory] = names
    groups: dict[Hashable, _FileSet] = {}
    for directory in list(remaining.images):
        if keys := [key for key in get_keys(directory, False) if key in by_key]:
            group = groups.setdefault(keys[0], by_key[keys[0]])
            group.images[directory] = remaining.images.pop(directory)
    for group in groups.values():
        for directory in group.masks:
            del remaining.masks[directory]
        _prefer_image_directories(group)
    return list(groups.values())


def _prefer_image_directories(group: _FileSet) -> None:
    """Of parallel directories such as `image_2` and `depth`, keep those named as images."""
    named = {d: names for d, names in group.images.items() if parse_directory(d).role == "image"}
    if named and len({parse_directory(directory).group for directory in group.images}) > 1:
        group.images = named


def _pair_names(tree: FileTree, group: _FileSet) -> dict[File, File]:
    """Return the mask of each image in `group` that has one, in the order of the images."""
    images, masks = list(_iterate_files(group.images)), list(_iterate_files(group.masks))
    pairs: dict[File, File] = {}
    rule: _NameRule
    for rule in (
        (get_stem, get_stem),
        (str, get_stem),
        (get_stem, lambda name: _MASK_TAG.sub("", get_stem(name))),
        (get_untagged_stem, _get_untagged_mask_stem),
    ):
        masks = masks and _apply_rule(tree, images, masks, rule, pairs)
    if images and masks and not pairs:
        for rule in _infer_affix_rules(images, masks):
            masks = masks and _apply_rule(tree, images, masks, rule, pairs)
    return {image: pairs[image] for image in images if image in pairs}


def _infer_affix_rules(images: list[File], masks: list[File]) -> Iterator[_NameRule]:
    """Yield rules that remove what the names of all masks, or of all images, have in common."""
    _, suffix = _find_common_affixes(masks)
    word_suffix = re.sub(r"^[^-_. ]*(?=[-_. ])", "", suffix)
    yield get_untagged_stem, _make_affix_remover("", word_suffix)
    image_affixes, mask_affixes = _find_common_affixes(images), _find_common_affixes(masks)
    yield _make_affix_remover(*image_affixes), _make_affix_remover(*mask_affixes)


def _find_common_affixes(files: list[File]) -> tuple[str, str]:
    """Return the prefix and suffix that all stems share. Neither cuts into a number."""
    stems = list({get_untagged_stem(name) for _, name in files})
    if len(stems) == 1:
        match = _LAST_WORD.search(stems[0])
        return "", match[0] if match and not match[0][1:].isdecimal() else ""
    prefix = get_common_prefix(stems)
    suffix = get_common_prefix([stem[::-1] for stem in stems])[::-1]
    return prefix.rstrip("0123456789"), suffix.lstrip("0123456789")


def _make_affix_remover(prefix: str, suffix: str) -> Callable[[str], str]:
    return lambda name: get_untagged_stem(name).removeprefix(prefix).removesuffix(suffix)


def _apply_rule(
    tree: FileTree, images: list[File], masks: list[File], rule: _NameRule, pairs: dict[File, File]
) -> list[File]:
    """Add the matches under `rule` to `pairs`, and return the masks that match no image."""
    get_image_key, get_mask_key = rule
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[get_image_key(image[1])].append(image)
    unmatched = []
    for mask in masks:
        matches = images_by_key.get(get_mask_key(mask[1]))
        if not matches:
            unmatched.append(mask)
        elif len(matches) > 1:
            raise _make_ambiguity_error(tree, mask, matches[0], matches[1], "--images")
        elif pairs.setdefault(matches[0], mask) != mask:
            raise _make_ambiguity_error(tree, matches[0], pairs[matches[0]], mask, "--masks")
    return unmatched


def _make_ambiguity_error(
    tree: FileTree, file: File, first: File, second: File, option: str
) -> DataError:
    fix = "Remove one" if first[0] == second[0] else f"Choose a directory with {option} NAME"
    return DataError(
        f"{tree.get_path(*file)} could belong to {tree.get_path(*first)} or to "
        f"{tree.get_path(*second)}. {fix}."
    )
