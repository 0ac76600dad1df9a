"""A search for text that a deletion should have erased."""


def find_files_containing(directory, marker):
    """Return the sorted relative paths of the files under `directory` that contain `marker`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(directory)) for path in paths if marker.encode() in path.read_bytes())
