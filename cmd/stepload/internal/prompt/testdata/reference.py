"""Print the ids that the tokenizers package gives the texts on standard input.

Usage: reference.py TOKENIZER_JSON SAVE_AS. It also saves the tokenizer again, in the
package's newest version of the file.
"""

import json
import sys

from tokenizers import Tokenizer

loaded = Tokenizer.from_file(sys.argv[1])
loaded.save(sys.argv[2], pretty=False)
tokenizer = loaded.compile()
json.dump([list(tokenizer.encode(text).ids) for text in json.load(sys.stdin.buffer)], sys.stdout)
