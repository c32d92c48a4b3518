"""`.env` as people save and type it: the value that they meant, or an error that names the cause."""

import pytest

from reach_workers import Reach
from reach_workers.env_file import read_env_file
from reach_workers.errors import ConfigError
from reach_workers.settings import Settings
from tests.support import manual


@pytest.fixture
def read(tmp_path):
    def read(content, **outside):
        (tmp_path / ".env").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_env_file(tmp_path / ".env", outside)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffA=hunter2\r\n",
        "# a note\r\rA=hunter2\r",
        "  export A = hunter2  # a note",
        "\xa0A\u3000=\xa0hunter2\xa0",
        "A='hunter2' #a note",
        'A = "hunter2"\t',
        "A=\nA=hunter2",
        "A=hunter2\nA='hunter2'",
        "A=${UNSET:-hunter}2",
    ],
)
def test_the_usual_ways_to_write_a_line_agree(read, text):
    assert read(text) == {"A": "hunter2"}


@pytest.mark.parametrize(
    "value", ["a#b", "#a", "pa$$w$d", "$2b$12$ABCD", "a=b==", r"C:\new\\x", "it's", '{"a": "b"}', "密 码é"]
)
def test_an_unquoted_secret_is_taken_as_typed(read, value):
    assert read(f"A={value}\nB=2") == {"A": value, "B": "2"}


@pytest.mark.parametrize("value", ["a #b", "a # b", "${B}", "a\\\\b\\n\\", "a\u200bb", "“a”", "a\nB=1"])
def test_single_quotes_keep_anything(read, value):
    assert read(f"A='{value}'") == {"A": value}


def test_double_quotes_take_the_escapes_that_are_certain(read):
    assert read(r'A="a\"b\\c"')["A"] == 'a"b\\c'
    assert read(r'A="-----BEGIN KEY-----\nabc\n"')["A"] == "-----BEGIN KEY-----\nabc\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("A=hunter2 #1", "may end in a comment"),
        ("A = #hunter2", "may end in a comment"),
        ("A=hunter2 ＃注释", "may end in a comment"),
        ("A=“hunter2”", "unusual quote"),
        (r'A="hunter2\temp"', "backslash"),
        (r'A="hunter2\new"', "backslash"),
        ("A=hunter2\u200b", "zero width space"),
        ("A=$(cat hunter2)", "command"),
        ("A=hunter2$BASE", "may name a variable"),
        ("A=${hunter2}", "names no variable"),
        ("A=${BASE-hunter2}", "names no variable"),
        ("A＝hunter2", "fullwidth equals sign"),
        ("\u200bA=hunter2", "zero width space"),
        ("BASE=hunter2", "another value on line 1"),
        ("A:hunter2", "NAME=value"),
        ("hunter2", "NAME=value"),
        ("A='hunter2'#1", "NAME=value"),
        ('A="hunter2\nB="b"', "NAME=value"),
    ],
)
def test_a_doubtful_line_is_named_and_not_repeated(read, line, cause):
    with pytest.raises(ConfigError, match=rf"\.env:3: .*{cause}") as raised:
        read(f"BASE='two\nlines'\n{line}\n")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("content", ["A=1".encode("utf-16"), b"A=1\n" + "B=2".encode("utf-16-le"), b"A=\xe9"])
def test_another_encoding_is_named(read, content):
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        read(content)


def test_a_setting_counts_in_any_letter_case(read):
    assert read("reach_Url=a\nother=b") == {"REACH_URL": "a", "other": "b"}


def test_the_environment_wins_also_in_references(read):
    assert read("A=1\nB=${A}/${C}", A="2", C="3") == {"A": "2", "B": "2/3", "C": "3"}


def test_lines_that_are_usual_in_a_file_shared_with_other_programs(read):
    assert read("2FA_KEY=a\nPYTHONPATH=${PYTHONPATH}:src") == {"2FA_KEY": "a", "PYTHONPATH": ":src"}


def test_references_cannot_double_without_end(read):
    with pytest.raises(ConfigError, match="over 100,000 characters"):
        read("V0=x\n" + "".join(f"V{n + 1}=${{V{n}}}${{V{n}}}\n" for n in range(60)))


def test_the_manuals_example(read):
    env = read(manual.examples("reference/settings.md", "ini")[0])
    assert env["SHOP_URL"] == "https://shop.example.com/api"
    assert env["DB_PASSWORD"] == r"taken #as \typed ${here}"


def test_an_emptied_key_file_is_not_taken_for_a_key(tmp_path):
    settings = Settings(tmp_path, {})
    assert settings.secret_key == settings.secret_key
    (settings.home / "secret-key").write_text("")
    with pytest.raises(ConfigError, match="is empty"):
        _ = settings.secret_key


def test_a_client_minds_only_its_own_lines_in_the_file_of_the_program_that_hosts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REACH_URL", raising=False)
    foreign = "source other.env\nDATA=$(pwd)/data\nMODE=a\nMODE=b\nPORT=8123\n"
    (tmp_path / ".env").write_text(foreign + "REACH_URL=http://127.0.0.1:${PORT}\n")
    Reach(key="k").close()
    assert Settings.load(as_guest=True).get("URL") == "http://127.0.0.1:8123"

    (tmp_path / ".env").write_text(foreign + "REACH_URL=http://${MODE}\n")
    with pytest.raises(ConfigError, match=":6: the value of REACH_URL"):
        Reach(key="k")
