"""From a batch's labels to the targets of the loss."""
