"""What a folder may hold after a power cut, given no more than POSIX promises.

A file's bytes are safe once the file is synced, and a name once its folder is. Any other change
may be lost, whatever became of the changes around it, and a file may be torn. Only a rename within
one folder is atomic.

A tree is a dict by name, of bytes for a file and of a tree for a folder.
"""

import os
from itertools import takewhile
from operator import eq


def read_tree(folder):
    return {p.name: read_tree(p) if p.is_dir() else p.read_bytes() for p in folder.iterdir()}


def write_tree(folder, tree):
    folder.mkdir()
    for name, item in tree.items():
        if isinstance(item, dict):
            write_tree(folder / name, item)
        else:
            (folder / name).write_bytes(item)


class _File:
    def __init__(self):
        self.synced = self.current = b""

    def sync(self):
        self.synced = self.current

    def torn(self):
        """Cut short; or at its full length, with a block that never came."""
        same = len(list(takewhile(bool, map(eq, self.synced, self.current))))
        middle = (same + len(self.current)) // 2
        yield self.current[:middle]
        yield self.current[:same] + bytes(middle - same) + self.current[middle:]


class _Folder:
    def __init__(self):
        self.synced, self.current = {}, {}
        self.changes = []  # since the last sync; each gives names their new node, or None

    def sync(self):
        self.synced, self.changes = self.current, []


class Disk:
    """Follows a folder, which it must `look` at between any two operations. It can be pickled."""

    def __init__(self, root):
        self._root, self._by_inode = root, {}
        self.look()
        for node in self._by_inode.values():
            node.sync()

    def look(self):
        known, self._by_inode = self._by_inode, {}

        def visit(path, inode, is_folder):
            node = known.get(inode) or (_Folder() if is_folder else _File())
            self._by_inode[inode] = node
            if not is_folder:
                with open(path, "rb") as stream:
                    node.current = stream.read()
                return node
            before = node.current
            node.current = {e.name: visit(e.path, e.inode(), e.is_dir()) for e in os.scandir(path)}
            names = [n for n in before | node.current if before.get(n) is not node.current.get(n)]
            if names:
                node.changes.append({name: node.current.get(name) for name in names})
            return node

        self._top = visit(self._root, os.stat(self._root).st_ino, True)

    def sync(self, path):
        self._by_inode[os.stat(path).st_ino].sync()

    def after_a_cut(self):
        """Trees in which all, none, only one, or all but one of the unsynced changes are lost."""
        unsynced = list(dict.fromkeys(_unsynced(self._top)))
        choices = [set(unsynced), set()]
        choices += [{one} for one in unsynced] + [set(unsynced) - {one} for one in unsynced]
        for lost in choices:
            yield _tree(self._top, lost, {})
        for file in unsynced:
            for data in file.torn() if isinstance(file, _File) else ():
                yield _tree(self._top, set(), {file: data})


def _unsynced(node):
    if isinstance(node, _File):
        yield from [node] if node.current != node.synced else []
        return
    yield from ((node, index) for index in range(len(node.changes)))
    for entries in (node.synced, *node.changes):
        for child in filter(None, entries.values()):
            yield from _unsynced(child)


def _tree(node, lost, torn):
    if isinstance(node, _File):
        return torn.get(node, node.synced if node in lost else node.current)
    entries = dict(node.synced)
    for index, change in enumerate(node.changes):
        entries |= {} if (node, index) in lost else change
    return {name: _tree(child, lost, torn) for name, child in entries.items() if child}
