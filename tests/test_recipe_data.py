import gzip
import io
import json
import random
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from sparsewire.recipes import corpus, pictures
from sparsewire.recipes.batches import Batches, Samples, shuffled
from sparsewire.recipes.idx import read_idx


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 1000, 4097])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, "key")) == list(range(count))


def test_shuffles_mix_and_need_no_memory():
    for key in map(str, range(20)):
        order = shuffled(np.arange(6000), 6000, key)
        assert abs(np.corrcoef(order, np.arange(6000))[0, 1]) < 0.1
        assert min(len(set(batch // 600)) for batch in order.reshape(-1, 60)) >= 7
    assert len(set(shuffled(np.arange(100), 10**15, "key"))) == 100


@pytest.mark.parametrize("seed", range(5))
def test_workers_get_different_samples_in_a_new_order_every_epoch(seed):
    rng = random.Random(seed)
    samples, size, workers = Samples(7, rng.randrange(200, 900), 20), rng.randrange(1, 9), rng.randrange(1, 5)
    shards = [Batches(samples, list, size, rank, workers, seed) for rank in range(workers)]
    epochs = []
    for epoch in range(2):
        for shard in shards:
            shard.set_epoch(epoch)
        epochs.append(seen := [number for shard in shards for batch in shard for number in batch])
        assert len(set(seen)) == len(seen) > len(samples) - size * workers
        assert set(seen) <= set(range(7, 7 + samples.count)) - set(samples.evaluation())
    assert epochs[0] != epochs[1]
    batches = iter(shards[0])
    next(batches)
    state, rest = shards[0].state_dict(), list(batches)
    shards[0].load_state_dict(state)
    assert list(shards[0]) == rest


def gathered(*paths, fields=("text",)):
    spans = corpus.gather(paths, fields, out := io.BytesIO())
    assert spans[-1].stop == len(out.getvalue())
    return out.getvalue()


TEXT = "Grüße, 世界\n\n  مرحبا 🙂\n"
CLEAN = TEXT.rstrip().encode() + b"\0"


@pytest.mark.parametrize("chunk", [1, 3, 2**20])
@pytest.mark.parametrize(
    "saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT[:-1], f"\n{TEXT}\n \n"]
)
def test_text_as_people_save_it(tmp_path, monkeypatch, saved, chunk):
    monkeypatch.setattr(corpus, "_CHUNK", chunk)
    (tmp_path / "a.txt").write_bytes(saved.encode())
    assert gathered(tmp_path / "a.txt") == CLEAN


def test_an_untidy_text_folder(tmp_path, caplog):
    folder = tmp_path / "my [red] données"
    for name, content in {
        "deep/er/a.txt.gz": gzip.compress(TEXT.encode()),
        "empty.txt": b"",
        "photo.png": b"\x89PNG\r\n",
        "late.bin": b"a" * (2**20 + 5) + b"\0",
        "old.txt": "café".encode("latin-1"),
        ".git/config": b"hidden",
        "desktop.ini": b"clutter",
        "run/sparsewire.json": b"{}",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "deep/loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    assert gathered(folder) == CLEAN
    assert len(caplog.messages) == 3
    assert all(name in caplog.text for name in ("photo.png", "late.bin", "old.txt"))
    with pytest.raises(ValueError, match=r"old\.txt is not UTF-8"):
        gathered(folder / "old.txt")
    with pytest.raises(ValueError, match="no text"):
        gathered(folder / "empty.txt")


def test_json_lines(tmp_path):
    file = tmp_path / "DATA.JSONL"
    lines = [json.dumps({"id": 1, "text": TEXT}), "", " ", '{"text": ""}', '"a\u2028b"']
    file.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    assert gathered(file) == CLEAN + "a\u2028b\0".encode()
    file.write_text('{"q": "Why?", "a": "Because."}\n')
    assert gathered(file, fields=["q", "a"]) == b"Why?\nBecause.\0"
    for line, cause in [("{'a': 1}", "not JSON"), ('{"body": ""}', "body.*--field"), ('{"text": null}', "holds null")]:
        file.write_text(f'"fine"\n\n{line}\n')
        with pytest.raises(ValueError, match=f"DATA.JSONL, line 3.*{cause}"):
            gathered(file)


def test_a_corpus_streams_through_bounded_memory(tmp_path):
    (tmp_path / "big.txt").write_bytes(b"one long line " * 2**22)
    tracemalloc.start()
    with (tmp_path / "out").open("wb") as out:
        [samples] = corpus.windows(corpus.gather([tmp_path / "big.txt"], [], out), 64, 1000)
        assert len(next(iter(Batches(samples, list, 16, 0, 2, 0)))) == 16
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20 < 50 * 2**20 < samples.count * 64


def test_small_paths_join_a_neighbour_and_windows_cover_the_text(tmp_path):
    for name, size in zip("abcd", (10, 5000, 9000, 10), strict=True):
        (tmp_path / name).write_text("x" * size)
    spans = corpus.gather(sorted(tmp_path.iterdir()), [], io.BytesIO())
    assert spans == [range(5012), range(5012, 14024)]
    assert corpus.windows(spans, 100, 1000) == [Samples(0, 50, 2), Samples(50, 90, 4)]
    with pytest.raises(ValueError, match="too few"):
        corpus.windows([range(128)], 64, 1000)


def write_idx(path, array, code=0x08):
    data = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_idx_files(tmp_path):
    array = np.arange(-3, 3).reshape(2, 3).astype(">i2")
    for name in ("plain", "packed.gz"):
        write_idx(path := tmp_path / name, array, 0x0B)
        assert read_idx(path).tolist() == array.tolist()
        for damaged in (path.read_bytes()[:-3], b"", b"<html>"):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"cannot read .*{name}"):
                read_idx(path)


def pictures_in(*paths, size=None):
    found = pictures.gather(paths, size, out := io.BytesIO())
    return found, np.frombuffer(out.getvalue(), np.uint8).reshape(-1, found.size, found.size, found.channels)


def test_idx_folders(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (30, 12, 12), np.uint8)
    labels = np.arange(30, dtype=np.uint8) % 12
    for name in ("train-images.idx3-ubyte", "train-images.idx3-ubyte.gz"):
        write_idx(tmp_path / name, images[:20])
    write_idx(tmp_path / "train-labels.idx1-ubyte.gz", labels[:20])
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", images[20:])
    with pytest.raises(ValueError, match="no t10k-labels-idx1-ubyte"):
        pictures_in(tmp_path)
    write_idx(tmp_path / "t10k-labels-idx1-ubyte", labels[20:])
    found, pixels = pictures_in(tmp_path)
    assert (pixels[..., 0] == images).all() and (found.labels == labels).all()
    assert (found.sources, found.test.tolist()) == ([Samples(0, 20)], list(range(20, 30)))
    alone, pixels = pictures_in(tmp_path / "t10k-images-idx3-ubyte.gz", size=8)
    assert (alone.sources, pixels.shape) == ([Samples(0, 10, 1)], (10, 8, 8, 1))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_an_untidy_image_folder(tmp_path, caplog):
    grey = Image.new("RGB", (40, 40), (102, 102, 102))
    for name, image in {
        "a.png": grey,
        "b.JPG": grey.resize((500, 90)),
        "c.bmp": grey.convert("L").resize((3, 5)),
        "d.PNG": Image.new("RGBA", (9, 9), (0, 0, 0, 153)),
        "e.gif": grey,
        "f.png": Image.fromarray(np.full((9, 9), 102 * 257, np.uint16)),
        "deeper/g.jpeg": grey.convert("CMYK"),
    }.items():
        save(image, tmp_path / "gris é" / name)
    half = Image.new("L", (32, 32))
    half.paste(255, (0, 0, 16, 32))
    (exif := Image.Exif())[0x0112] = 3  # Upside down.
    save(half, tmp_path / "train/turned.png", exif=exif)
    (tmp_path / "empty").mkdir()
    for name in (".DS_Store", "train/._turned.png", "train/Thumbs.db", "train/notes.txt"):
        (tmp_path / name).write_bytes(b"junk")
    found, pixels = pictures_in(tmp_path)
    assert (found.classes, found.labels.tolist()) == (["gris é", "train"], [0] * 7 + [1])
    assert np.abs(pixels[:7] - 102.0).max() <= 2
    assert (pixels[7, 0, 0, 0], pixels[7, 0, -1, 0]) == (0, 255)
    assert "Skipped 1 " in caplog.text and "notes.txt" in caplog.text
    for content in (b"", (tmp_path / "gris é/b.JPG").read_bytes()[:700]):
        (tmp_path / "train/broken.jpg").write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot read the image .*broken\.jpg"):
            pictures_in(tmp_path)


def test_train_and_test_folders_and_classes_across_paths(tmp_path):
    for name in ("one/train/cat", "one/train/dog", "one/Val/dog", "two/bee", "two/dog"):
        save(Image.new("L", (8, 8)), tmp_path / name / "0.png")
    found, _ = pictures_in(tmp_path / "one", tmp_path / "two")
    assert (found.classes, found.labels.tolist()) == (["bee", "cat", "dog"], [1, 2, 2, 0, 2])
    assert (found.sources, found.test[0]) == ([Samples(0, 2), Samples(3, 2, 1)], 2)
    for path, cause in [("one/Val", "two classes"), ("two/bee", "for each class"), ("two/bee/0.png", "neither")]:
        with pytest.raises(ValueError, match=cause):
            pictures_in(tmp_path / path)
