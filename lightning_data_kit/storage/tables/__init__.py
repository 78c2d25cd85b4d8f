"""The one table reader: DataFrames, Arrow tables, and delimited, Parquet, JSON Lines and spreadsheet files."""

from lightning_data_kit.storage.tables.reading import TableData, first_row, read_table
from lightning_data_kit.storage.tables.table import Table

__all__ = ["Table", "TableData", "first_row", "read_table"]
