"""Turns Word documents, Excel workbooks and PowerPoint slides into Markdown-like text. anydoc parses them."""
