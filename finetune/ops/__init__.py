"""The backends, which implement the operations that every model family uses: linear, attention, norm and loss."""
