"""Between casi's types and the messages of credit.proto."""
