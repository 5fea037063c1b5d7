import pytest

from etsuite.models._own_data import EVALUATION, own_images, own_texts, read_image

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(EVALUATION, str(tmp_path))
    return tmp_path


def test_nothing_is_read_unless_asked(monkeypatch):
    monkeypatch.delenv(EVALUATION, raising=False)
    assert own_images(EVALUATION) == own_texts(EVALUATION) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_one_per_line_whatever_wrote_it(folder, encoding):
    (folder / "b.TXT").write_bytes("café au lait\r\n\r\n  \r\n last ".encode(encoding))
    (folder / "a.txt").write_text("first\n")
    assert own_texts(EVALUATION) == ["first", "café au lait", "last"]
    assert own_images(EVALUATION) == []


def test_images_are_found_in_subfolders_but_not_hidden_ones(folder):
    for name in ["cats/b.JPG", "a.png", "._a.png", ".thumbnails/a.png", "labels.csv"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    assert own_images(EVALUATION) == [folder / "a.png", folder / "cats/b.JPG"]


@pytest.mark.parametrize(("mode", "colour"), [("L", 100), ("RGBA", (100, 100, 100, 255)), ("I;16", 100 * 257)])
def test_images_become_8_bit_rgb(tmp_path, mode, colour):
    Image.new(mode, (2, 2), colour).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (100, 100, 100)


def test_a_photograph_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: a quarter turn
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").size == (2, 4)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_image_is_named(tmp_path, kept):
    file = tmp_path / "bad.png"
    Image.effect_noise((64, 64), 50).save(file)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(ValueError, match=r"cannot read .*bad\.png as an image"):
        read_image(file)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("labels.csv", b"x", "ETSUITE_EVALUATION_DATA: .* holds no images"),
        ("a.txt", b"\n \n", "ETSUITE_EVALUATION_DATA: .* are blank"),
        ("a.txt", b"caf\xe9", r"cannot read .*a\.txt as UTF-8"),
    ],
)
def test_a_folder_with_nothing_to_read_is_an_error(folder, name, content, complaint):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=complaint):
        own_texts(EVALUATION)


def test_a_missing_folder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv(EVALUATION, str(tmp_path / "typo"))
    with pytest.raises(ValueError, match="typo is not a folder"):
        own_images(EVALUATION)
