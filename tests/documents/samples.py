"""Writes small PDFs and Office files."""

import io
import zipfile
import zlib

_PICTURE = "q 99 0 0 99 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
_LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >> /ID [<33> <33>]"
_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATIONS = f"{_SCHEMAS}/officeDocument/2006/relationships"
_NAMESPACE = f'xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main" xmlns:m="{_SCHEMAS}/officeDocument/2006/math"'


def pdf(*pages, locked=False):
    """A page is a list of lines, each with its size in points, or None for a scan. An empty line leaves a gap."""

    def content(lines):
        shown = " ".join(f"/F {size} Tf 0 {-1.2 * size} Td ({text}) Tj" for size, text in lines or ())
        return _PICTURE if lines is None else f"BT 72 760 Td {shown} ET"

    return drawn(*map(content, pages), locked=locked)


def at(x, y, text, size=10):
    """Draws the text there, from left to right."""
    return f"BT /F {size} Tf {x} {y} Td <{text.encode('cp1252').hex()}> Tj ET "


def drawn(*contents, meanings=None, widgets=(), locked=False):
    """`meanings` gives the text that a character's glyph stands for. `widgets` are the first page's fields."""
    pairs = [f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in (meanings or {}).items()]
    first_page = 4 + len(widgets)
    fields = " ".join(f"{number} 0 R" for number in range(4, first_page))
    kids = " ".join(f"{first_page + 2 * page} 0 R" for page in range(len(contents)))
    font = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    font += " /ToUnicode 3 0 R" if pairs else ""
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [{fields}] >> >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        _stream(f"{len(pairs)} beginbfchar {' '.join(pairs)} endbfchar"),
        *(f"<< /Type /Annot /Subtype /Widget {widget} >>" for widget in widgets),
    ]
    for content in contents:
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F << {font} >> >> >>"
        objects += f"<< {page} /Annots [{fields}] /Contents {len(objects) + 2} 0 R >>", _stream(content)
        fields = ""
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {_LOCK * locked} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + trailer).encode("cp1252")


def _stream(content):
    return f"<< /Length {len(content)} >>\nstream\n{content}\nendstream"


def strokes(count, pages):
    """A small PDF with this many lines to draw on each page."""
    packed = zlib.compress(b"0 0 m 9 9 l S\n" * count)
    kids = b" ".join(b"%d 0 R" % (4 + page) for page in range(pages))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Count %d/Kids[%s]>>" % (pages, kids)]
    objects.append(b"<</Length %d/Filter/FlateDecode>>stream\n%s\nendstream" % (len(packed), packed))
    objects += [b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R>>"] * pages
    body = b"".join(b"%d 0 obj %s endobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>"


def paragraph(text, style=None):
    styled = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' if style else ""
    return f"<w:p>{styled}<w:r><w:t>{text}</w:t></w:r></w:p>"


def table(*rows):
    written = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in written)}</w:tbl>"


def docx(*blocks, numbering=""):
    styles = "".join(
        f'<w:style w:type="paragraph" w:styleId="Heading{level}"><w:name w:val="heading {level}"/></w:style>'
        for level in (1, 2)
    )
    return archive(
        {
            "word/document.xml": f"<w:document {_NAMESPACE}><w:body>{''.join(blocks)}</w:body></w:document>",
            "word/styles.xml": f"<w:styles {_NAMESPACE}>{styles}</w:styles>",
            "word/numbering.xml": f"<w:numbering {_NAMESPACE}>{numbering}</w:numbering>",
        }
    )


def xlsx(**sheets):
    """Each sheet is the XML of its rows. Style 1 is a date, and style 2 a percentage."""
    space = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{_RELATIONS}"'
    listed = "".join(f'<sheet name="{name}" sheetId="{id}" r:id="{name}"/>' for id, name in enumerate(sheets, 1))
    formats = '<numFmts><numFmt numFmtId="164" formatCode="yyyy-mm-dd"/></numFmts>'
    styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="164"/><xf numFmtId="9"/></cellXfs>'
    parts = {
        "xl/workbook.xml": f"<workbook {space}><sheets>{listed}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _relations("worksheet", sheets),
        "xl/styles.xml": f"<styleSheet {space}>{formats}{styles}</styleSheet>",
    }
    for name, rows in sheets.items():
        parts[f"xl/worksheets/{name}.xml"] = f"<worksheet {space}><sheetData>{rows}</sheetData></worksheet>"
    return archive(parts)


def pptx(*slides):
    """A slide is its title and its text, either of which may be empty."""
    space = f'xmlns:p="{_SCHEMAS}/presentationml/2006/main" xmlns:r="{_RELATIONS}"'
    space += f' xmlns:a="{_SCHEMAS}/drawingml/2006/main"'
    names = [f"slide{number}" for number in range(len(slides))]
    listed = "".join(f'<p:sldId id="{id}" r:id="{name}"/>' for id, name in enumerate(names, 256))
    parts = {
        "ppt/presentation.xml": f"<p:presentation {space}><p:sldIdLst>{listed}</p:sldIdLst></p:presentation>",
        "ppt/_rels/presentation.xml.rels": _relations("slide", names),
    }
    for name, texts in zip(names, slides, strict=True):
        shapes = "".join(
            f"<p:sp><p:nvSpPr><p:nvPr>{role}</p:nvPr></p:nvSpPr>"
            f"<p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
            for role, text in zip(('<p:ph type="title"/>', ""), texts, strict=True)
        )
        parts[f"ppt/slides/{name}.xml"] = f"<p:sld {space}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>"
    return archive(parts)


def _relations(kind, names):
    listed = (f'<Relationship Id="{name}" Type="{_RELATIONS}/{kind}" Target="{kind}s/{name}.xml"/>' for name in names)
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(listed)}</Relationships>'


def archive(parts):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, content in parts.items():
            file.writestr(name, content)
    return data.getvalue()
