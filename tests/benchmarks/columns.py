"""Adding, removing and renaming a column beside lerobot 0.7.1's tools, on ten copies of the G1 set."""

from benchmarks.edit import compare, prepare

if __name__ == "__main__":
    prepare()
    for job in ("add a column", "remove a column", "rename a column"):
        compare(job, 3)
