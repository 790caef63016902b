import os
import socket
import sys

import pytest

from expcore.commands.ui import access


def test_a_saved_address_is_private_and_one_that_is_not_is_replaced(tmp_path):
    access.save_address(tmp_path, first := access.saved_address(tmp_path))
    (file,) = tmp_path.glob("ui-*.json")
    assert (access.saved_address(tmp_path), file.stat().st_mode & 0o777) == (first, 0o600)
    file.chmod(0o644)
    assert access.saved_address(tmp_path).token != first.token


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the other end's user")
def test_another_users_connection_is_known_as_such(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as connection,
    ):
        assert access.peer_user(connection) == os.getuid()
        assert not access.is_another_user(connection)
        monkeypatch.setattr(access, "_USER", 1001)
        monkeypatch.setattr(access, "peer_user", lambda connection: 1002)
        assert access.is_another_user(connection)
