"""Write a bundle. `run.py`, `CMakeLists.txt` and `cpp/` are copied into it as they are."""
