"""Between messages and token ids: chat templates, grammars and reply parsing."""
