"""Making a pretrained model cheaper."""
