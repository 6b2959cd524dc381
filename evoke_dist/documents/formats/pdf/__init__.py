"""Turns a PDF into Markdown-like text. PDFium says where each character stands, and the rest is worked out here."""
