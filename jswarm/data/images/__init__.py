"""From picture files and published sets to arrays of bytes."""

from jswarm.data.images.sources import load_images as load_images
