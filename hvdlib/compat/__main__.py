from hvdlib.compat import _runner

if __name__ == "__main__":
    _runner.main()
