"""Works out what a bash script would run, without running it.

tree-sitter gives the statements. What only a real run could tell, such as a program's output, is a *hole* in
the text, and a condition on a hole has both its branches followed.
"""
