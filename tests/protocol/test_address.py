import pytest
from click.testing import CliRunner

from sidecar.cli.main import main
from sidecar.protocol import settings
from sidecar.protocol.address import parse_endpoint, read_key


@pytest.mark.parametrize(
    "address",
    [
        *("", "host:5555", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", "tcp://*:5555"),
        *("tcp://127.0.0.1:0", "udp://127.0.0.1:1", "ipc://", "ipc://@abstract", "inproc://a"),
    ],
)
def test_bad_addresses(address):
    with pytest.raises(ValueError, match="expected tcp://HOST:PORT or ipc://PATH"):
        parse_endpoint(address, None)


def test_a_socket_path_that_is_too_long():
    with pytest.raises(ValueError, match="107 bytes"):
        parse_endpoint("ipc:///" + "x" * 107, None)


@pytest.mark.parametrize(
    "host", ["*", "0.0.0.0", "[::]", "10.0.0.1", "node", "127.0.0.1", "localhost"]
)
def test_tcp_needs_a_key(host):
    with pytest.raises(ValueError, match="sidecar keygen"):
        parse_endpoint(f"tcp://{host}:5555", None, bind=True)


def test_keygen_makes_a_private_file_and_never_replaces_one(tmp_path):
    path = tmp_path / "key"
    made = CliRunner().invoke(main, ["keygen", str(path)])
    key = read_key(path)
    assert made.exit_code == 0 and path.stat().st_mode & 0o777 == 0o600
    assert key.server_secret not in made.output + repr(parse_endpoint("tcp://node:1", str(path)))
    again = CliRunner().invoke(main, ["keygen", str(path)])
    assert again.exit_code == 1 and "exists" in again.output and read_key(path) == key


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_as_an_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "key"
    CliRunner().invoke(main, ["keygen", str(path)])
    key = read_key(path)
    path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert read_key(path) == key


def test_bad_keys_are_named_and_not_shown(tmp_path):
    path = tmp_path / "key"
    with pytest.raises(FileNotFoundError, match="sidecar keygen"):
        read_key(path)
    path.write_text('{"server_secret": "hush"}')
    for given in (path, path.with_name(path.read_text())):
        with pytest.raises((ValueError, OSError), match="sidecar keygen") as caught:
            read_key(given)
        assert "hush" not in str(caught.value)


@pytest.mark.parametrize("text", ["lots", "0", "nan"])
def test_a_bad_setting_names_its_variable(monkeypatch, text):
    monkeypatch.setenv("GRAD_SIDECAR_RING_MB", text)
    with pytest.raises(ValueError, match="GRAD_SIDECAR_RING_MB"):
        settings.check_all()
