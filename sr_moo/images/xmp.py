"""Updating of the XMP properties that describe an image's pixel grid or its file's layout."""

import re
from xml.dom import minidom
from xml.parsers.expat import ExpatError

_TIFF = "http://ns.adobe.com/tiff/1.0/"
_EXIF = "http://ns.adobe.com/exif/1.0/"
_PANORAMA = "http://ns.google.com/photos/1.0/panorama/"
# Each pattern matches a namespace followed by a property name.
_SCALED = re.compile(
    rf"{_TIFF}[XY]Resolution|{_EXIF}FocalPlane[XY]Resolution|{_PANORAMA}(\w+Pixels|LargestValidInteriorRect\w+)"
    r"|http://www\.dji\.com/drone-dji/1\.0/Calibrated\w+"
)
# A thumbnail, and data outside the XMP packet: extended XMP, a motion photo's clip, and depth and gain maps.
_REMOVED = re.compile(
    r"http://ns\.adobe\.com/(xap/1\.0/Thumbnails|xmp/note/HasExtendedXMP|hdr-gain-map/.*)"
    r"|http://ns\.google\.com/photos/(1\.0/(camera/(MotionPhoto|MicroVideo)|container/|depthmap/|image/)|dd/).*"
)
# These refer to the axes of the stored pixels, which change when the orientation is applied.
_REMOVED_IF_REORIENTED = re.compile(rf"{_SCALED.pattern}|http://www\.metadataworkinggroup\.com/schemas/regions/Regions")


def update_xmp(packet: bytes, width: int, height: int, scale: int, was_reoriented: bool) -> bytes:
    """Return `packet` for an upright output of `width` by `height` pixels, upscaled by `scale`. Raise `ValueError`."""
    try:
        document = minidom.parseString(packet.strip(b"\0 \t\r\n"))
        elements = document.getElementsByTagName("*")
    except (ExpatError, LookupError, RecursionError) as error:
        raise ValueError(f"its XML is malformed: {error}") from error
    new_values = {f"{_TIFF}Orientation": 1, f"{_TIFF}ImageWidth": width, f"{_TIFF}ImageLength": height}
    new_values |= {f"{_EXIF}PixelXDimension": width, f"{_EXIF}PixelYDimension": height}
    # A property is either an element or an attribute.
    for element in elements:
        for node in [element, *element.attributes.values()]:
            name = f"{node.namespaceURI}{node.localName}"
            value_node = element.firstChild if node is element else node
            if _REMOVED.fullmatch(name) or (was_reoriented and _REMOVED_IF_REORIENTED.fullmatch(name)):
                _remove_property(element, node)
            elif value_node is not None and name in new_values:
                value_node.nodeValue = str(new_values[name])
            elif value_node is not None and _SCALED.fullmatch(name):
                value_node.nodeValue = _scale_number(value_node.nodeValue or "", scale)
    return "".join(node.toxml() for node in document.childNodes).encode()


def _remove_property(element: minidom.Element, node: minidom.Node) -> None:
    if isinstance(node, minidom.Attr):
        element.removeAttributeNode(node)
    elif element.parentNode is not None:
        element.parentNode.removeChild(element)


def _scale_number(text: str, scale: int) -> str:
    """Multiply `text`, an integer, a decimal or a ratio such as 72/1, by `scale`."""
    return re.sub(r"\d+(\.\d+)?", lambda match: f"{float(match[0]) * scale:.12g}", text, count=1)
