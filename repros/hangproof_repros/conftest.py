collect_ignore = ["scripts"]  # pytest would take fit_then_test.py for a test file, and import Lightning
