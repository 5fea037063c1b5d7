"""Which lines of a backend each case reaches, and so which cases an edit can break."""

REACH = "etsuite.reach"  # the name under which a listener gets what a job has reached
