import dataclasses
import gzip
import hashlib
import http.server
import os
import struct
import tarfile
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import jswarm
from jswarm.data.images import mnist
from jswarm.data.images.image_set import Preparation

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (6, 28, 28), np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9], np.uint8)


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


PUBLISHED = {
    f"{name}.gz": gzip.compress(idx(array))
    for name, array in zip(mnist.FILES, [PIXELS[:4], LABELS[:4], PIXELS[4:], LABELS[4:]], strict=True)
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The files that a server on this machine gives out in place of MNIST's; the cache is `tmp_path`."""
    files = dict(PUBLISHED)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path[1:] not in files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(PUBLISHED[self.path[1:]])))
            self.end_headers()
            self.wfile.write(files[self.path[1:]])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as local:
        threading.Thread(target=local.serve_forever, args=(0.01,), daemon=True).start()
        checks = tuple(hashlib.sha256(content).hexdigest() for content in files.values())
        source = dataclasses.replace(
            mnist.SOURCES["mnist"], url=f"http://127.0.0.1:{local.server_port}/", checks=checks
        )
        monkeypatch.setitem(mnist.SOURCES, "mnist", source)
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("JSWARM_DATA", raising=False)
        yield files
        local.shutdown()


def test_mnist_is_downloaded_once(server):
    jswarm.load_images("mnist")
    server.clear()
    images = jswarm.load_images("mnist")
    np.testing.assert_array_equal(images.train[0][..., 0], PIXELS[:4])
    np.testing.assert_array_equal(images.test[1], LABELS[4:])


@pytest.mark.parametrize("damage", [lambda content: content[:100], lambda content: content[::-1], None])
def test_a_broken_download_leaves_nothing_and_says_what_to_put_where(server, tmp_path, damage):
    name = next(iter(server))
    content = server.pop(name)
    if damage:
        server[name] = damage(content)
    with pytest.raises(OSError, match=r"put train-images.*t10k-labels-idx1-ubyte\.gz from .* into .*mine.mnist"):
        jswarm.load_images("mnist", data_dir=tmp_path / "mine")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PUBLISHED["train-images-idx3-ubyte.gz"][:500], "cut off"),
        (gzip.compress(idx(PIXELS)[:-1]), "cut off"),
        (b"<html>not found</html>", "damaged"),
        (gzip.compress(idx(np.zeros(99, np.uint8))), "not an idx file of 28 x 28"),
        (gzip.compress(idx(PIXELS)), "6 images but .* 4 labels"),
    ],
    ids=range(5),
)
def test_a_wrong_idx_file_is_named(server, tmp_path, content, message):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist" / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images.*{message}"):
        jswarm.load_images("mnist", data_dir=tmp_path)


def test_idx_files_that_a_browser_unpacked_are_read(server, tmp_path):
    (tmp_path / "mnist").mkdir()
    for name in list(server):
        (tmp_path / "mnist" / name.removesuffix(".gz")).write_bytes(gzip.decompress(server.pop(name)))
    np.testing.assert_array_equal(jswarm.load_images("MNIST", data_dir=tmp_path).test[0][..., 0], PIXELS[4:])


@pytest.mark.parametrize("name", mnist.SOURCES)
def test_the_real_files_have_the_recorded_checksums(name):
    if "JSWARM_DATA" not in os.environ:
        pytest.skip("JSWARM_DATA is not set")
    for file, check in zip(mnist.FILES, mnist.SOURCES[name].checks, strict=True):
        with open(f"{os.environ['JSWARM_DATA']}/{name}/{file}.gz", "rb") as opened:
            content = opened.read()
        assert hashlib.sha256(content).hexdigest() == check
    assert np.bincount(jswarm.load_images(name).test[1])[0] == {"mnist": 980, "fashion-mnist": 1000}[name]


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def test_one_picture_reads_the_same_however_it_was_saved(tmp_path):
    grey = PIXELS[0, :20]
    plain = Image.fromarray(grey)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    save(plain, tmp_path / "a" / "plain.png")
    save(plain.convert("RGB"), tmp_path / "a" / "colour.BMP")
    save(plain.convert("P"), tmp_path / "a" / "palette.gif")
    save(plain.convert("RGBA"), tmp_path / "a" / "deeper" / "alpha.png")
    save(Image.fromarray(grey.astype(np.uint16) * 257), tmp_path / "b" / "16-bit.png")
    save(Image.fromarray(grey / np.float32(255)), tmp_path / "b" / "float.tiff")
    save(plain.rotate(90, expand=True), tmp_path / "b" / "camera.png", exif=sideways)
    save(Image.fromarray(np.stack([0 * grey, 255 - grey], -1)), tmp_path / "b" / "ink-on-nothing.png")
    images = jswarm.load_images(tmp_path)
    assert (images.labels, images.test, images.train[1].tolist()) == (("a", "b"), None, [0] * 4 + [1] * 4)
    np.testing.assert_array_equal(images.train[0], np.broadcast_to(grey[..., None], (8, 20, 28, 3)))


@pytest.fixture
def folder(tmp_path):
    for label, size in [("bus", (200, 100)), ("train", (300, 150)), ("train", (30, 70))]:
        save(Image.new("L", size, len(label)), tmp_path / label / f"{size[0]}.png")
    return tmp_path


def test_mixed_sizes_become_the_median_size_and_strays_are_named(folder):
    for name in ("bus/notes.txt", "bus/.DS_Store", "bus/._200.png", "Thumbs.db"):
        (folder / name).write_text("not a picture")
    with pytest.warns(UserWarning, match=r"left out.*: [^,]*notes\.txt$"):
        x, _ = jswarm.load_images(folder).train
    assert x.shape == (3, 32, 64, 1)
    assert x.mean(axis=(1, 2, 3)).tolist() == [3, 5, 5]


@pytest.mark.parametrize(("keep", "message"), [(0, "not a picture"), (400, "cut off")])
def test_a_damaged_picture_is_named(folder, keep, message):
    save(Image.fromarray(PIXELS[0]), path := folder / "bus" / "bad.png")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=f"bad.png is {message}"):
        jswarm.load_images(folder)


def test_train_and_test_folders_share_their_labels(tmp_path):
    for name in ("train/a", "train/b", "test/b"):
        save(Image.fromarray(PIXELS[0]), tmp_path / name / "1.png")
    assert jswarm.load_images(tmp_path).test[1].tolist() == [1]
    save(Image.fromarray(PIXELS[0]), tmp_path / "test/c/1.png")
    with pytest.raises(ValueError, match="class 'c', which its training part lacks"):
        jswarm.load_images(tmp_path)
    with pytest.raises(ValueError, match="needs a subfolder of pictures"):
        jswarm.load_images(tmp_path / "test/c")


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("all/TrainImages", "all/val"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_the_parts_are_found_under_their_usual_names(tmp_path, train, test):
    for name in (f"{train}/cat", f"{train}/dog", f"{test}/dog"):
        save(Image.fromarray(PIXELS[0]), tmp_path / name / "1.png")
    images = jswarm.load_images(tmp_path)
    assert (images.labels, images.test[1].tolist()) == (("cat", "dog"), [1])


def test_parts_without_classes_are_not_taken_for_classes(tmp_path):
    for name in ("train", "test"):
        save(Image.fromarray(PIXELS[0]), tmp_path / name / "1.png")
    with pytest.raises(ValueError, match="train needs a subfolder of pictures"), pytest.warns(match="test"):
        jswarm.load_images(tmp_path)


@pytest.mark.parametrize(
    ("black", "white", "kind"),
    [(0, 4095, "u2"), (29_000, 31_000, "u2"), (-1000, 3000, "i4"), (280, 310, "f4"), (0, 1e-3, "f4")],
)
def test_deep_pictures_have_their_real_range_and_share_it(tmp_path, black, white, kind):
    shares = np.linspace(0, 1, 16).reshape(4, 4)
    for label, top in (("bright", 1), ("dim", 0.3)):
        save(Image.fromarray((black + (white - black) * top * shares).astype(kind)), tmp_path / label / "1.tiff")
    images = jswarm.load_images(tmp_path)
    np.testing.assert_allclose(images.train[0][..., 0], [255 * shares, 76.5 * shares], atol=1)
    np.testing.assert_array_equal(images.preparation.read(tmp_path / "dim" / "1.tiff"), images.train[0][1])


def stroke(size, at, brightness=255):
    picture = Image.new("L", size)
    ImageDraw.Draw(picture).line([at, (at[0] + 20, at[1] + 10), (at[0], at[1] + 30)], brightness, 3)
    return picture


def test_handwriting_is_the_same_wherever_and_however_faintly_it_was_written():
    prepare = Preparation((28, 28, 1), ink=0.85)
    expected = prepare(stroke((64, 64), (5, 5)))
    assert np.count_nonzero((expected > 64).any(axis=1)) == 24
    for other in (stroke((200, 90), (150, 40), 51), ImageOps.invert(stroke((64, 64), (30, 20)))):
        np.testing.assert_allclose(prepare(other), expected, atol=1)
    assert not prepare(Image.new("L", (9, 9), 200)).any()


@pytest.mark.parametrize("name", ["input_%d_1_%d.jpg", "Locate{%d,1,%d}.jpg"])
def test_chinese_mnist_is_split_by_writer_from_pictures_or_their_archive(tmp_path, name):
    root = tmp_path / "chinese-mnist"
    with pytest.raises(FileNotFoundError, match=r"put chinese_mnist_jpg\.tar\.gz"):
        jswarm.load_images("chinese-mnist", data_dir=tmp_path)
    for writer, code in [(1, 2), (70, 15), (71, 1), (100, 11)]:
        save(stroke((64, 64), (code, 9)), root / "data" / (name % (writer, code)))
    loose = jswarm.load_images("chinese-mnist", data_dir=tmp_path)
    assert ["".join(loose.labels[label] for label in y) for _, y in (loose.train, loose.test)] == ["一亿", "零十"]
    with tarfile.open(archive := root / "chinese_mnist_jpg.tar.gz", "w:gz") as packed:
        packed.add(root / "data", "data")
    np.testing.assert_array_equal(jswarm.load_images("chinese_mnist", data_dir=tmp_path).test[0], loose.test[0])
    archive.write_bytes(archive.read_bytes()[:-300])
    with pytest.raises(ValueError, match="cut off"):
        jswarm.load_images("chinese-mnist", data_dir=tmp_path)


@pytest.fixture
def hcl(tmp_path):
    """Writer w's record r has ink in row r % 64, in the one column w."""
    (tmp_path / "hcl2000").mkdir()
    for name in ("xx001", "xx002", "xx009", "hh001", "hh002"):
        content, writer = bytearray(b"\xff" * 512 + bytes(3755 * 512)), int(name[2:])
        for record in range(3755):
            content[512 * (record + 1) + 8 * (record % 64) + writer // 8] = 0x80 >> writer % 8
        (tmp_path / "hcl2000" / f"{name}.hcl").write_bytes(content)
    return tmp_path


def test_hcl2000_gives_the_chosen_characters_and_writers(hcl):
    images = jswarm.load_images("hcl2000", data_dir=hcl, size=64, classes="座,阿", writers=[2, 9])
    assert (images.labels, images.train[1].tolist(), len(images.test[0])) == (("座", "阿"), [0, 1, 0, 1], 2)
    ink = np.argwhere(images.train[0][..., 0] == 255).tolist()
    assert ink == [[0, 3754 % 64, 2], [1, 1, 2], [2, 3754 % 64, 9], [3, 1, 9]]
    small = jswarm.load_images("hcl2000", data_dir=hcl, classes=2, writers=2)
    assert small.labels == ("啊", "阿")
    np.testing.assert_array_equal(small.train[0][3], small.preparation(Image.fromarray(images.train[0][1, ..., 0])))


def test_hcl2000_needs_the_memory_of_its_result_and_one_file(hcl):
    tracemalloc.start()
    images = jswarm.load_images("hcl2000", data_dir=hcl)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert images.train[0].shape == (3 * 3755, 28, 28, 1)
    assert peak < 5 * 3755 * 28**2 + 4 * 3755 * 64**2


def test_hcl2000_gives_its_test_writers_one_at_a_time_or_joined(hcl):
    images = jswarm.load_images("hcl2000", data_dir=hcl, classes=3)
    pieces = list(images.test_pieces)
    assert [y.tolist() for _, y in pieces] == [[0, 1, 2]] * 2
    np.testing.assert_array_equal(images.test[0][3:], pieces[1][0])


def test_hcl2000_mistakes_are_named(hcl):
    with pytest.raises(ValueError, match="no character 'A'"):
        jswarm.load_images("hcl2000", data_dir=hcl, classes="啊A")
    with pytest.raises(ValueError, match="none of the files hh"):
        jswarm.load_images("hcl2000", data_dir=hcl, writers=[9])
    with pytest.raises(FileNotFoundError, match=r"xx001\.hcl"):
        jswarm.load_images("hcl2000", data_dir=hcl / "elsewhere")
    os.truncate(hcl / "hcl2000" / "hh002.hcl", 1000)
    with pytest.raises(ValueError, match=r"hh002\.hcl has 1,000 bytes"):
        jswarm.load_images("hcl2000", data_dir=hcl)


def test_a_set_that_tfds_prepares_is_read_by_name(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    class SixSquares(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"picture": tfds.features.Image(), "digit": tfds.features.ClassLabel(names=list("abcdefghij"))}
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=("picture", "digit"))

        def _split_generators(self, _):
            parts = {"train": (range(4), LABELS), "validation": ([4, 5], LABELS), "test": ([0], [-1])}
            return {name: self._generate_examples(*part) for name, part in parts.items()}

        def _generate_examples(self, rows, labels):
            for row in rows:
                save(Image.fromarray(PIXELS[row]).convert("RGB"), path := tmp_path / f"{row}.png")
                yield row, {"picture": path, "digit": int(labels[row])}

    # The first call has TFDS prepare the set, and the second finds its files.
    for images in (jswarm.load_images("six_squares"), jswarm.load_images("six_squares:1.0.0", data_dir=tmp_path)):
        x, y = images.test
        np.testing.assert_array_equal(x[np.argsort(y), ..., 0], PIXELS[4:])
        assert (sorted(images.train[1]), images.labels[1]) == ([1, 1, 3, 4], "b")
    with pytest.raises(ValueError, match="'no_such_set' is not a file, a folder or a known data set"):
        jswarm.load_images("no_such_set", data_dir=tmp_path)
