return uid_named(arg(), arg()) or ''
