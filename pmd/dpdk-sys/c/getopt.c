/* An option parser for the EAL alone, because libc's has hidden state that the host program may be in the middle of
 * using. It takes no abbreviations and no clusters of short options. */
#include <getopt.h>
#include <string.h>

char *__wrap_optarg;
int __wrap_optind = 1, __wrap_optopt, __wrap_opterr;

/* Returns `option`, once it has its value from the rest of this word or from the next. */
static int with_value(int option, int need, char *attached, int argc, char *const argv[])
{
	__wrap_optarg = attached;
	if (attached)
		return need == no_argument ? '?' : option;
	if (need != required_argument)
		return option;
	if (__wrap_optind == argc)
		return '?';
	__wrap_optarg = argv[__wrap_optind++];
	return option;
}

int __wrap_getopt_long(int argc, char *const argv[], const char *shorts, const struct option *longs, int *index)
{
	if (__wrap_optind >= argc)
		return -1;
	char *word = argv[__wrap_optind++];

	/* Asking for help would make the EAL exit. */
	if (word[0] != '-' || !word[1] || word[1] == ':' || word[1] == 'h' || strcmp(word, "--help") == 0)
		return '?';
	if (word[1] != '-') {
		const char *known = strchr(shorts, word[1]);

		if (!known)
			return '?';
		return with_value(word[1], known[1] == ':', word[2] ? word + 2 : NULL, argc, argv);
	}
	char *name = word + 2;
	size_t len = strcspn(name, "=");

	for (*index = 0; longs[*index].name; ++*index) {
		const struct option *known = &longs[*index];

		if (strlen(known->name) == len && strncmp(known->name, name, len) == 0)
			return with_value(known->val, known->has_arg, name[len] ? name + len + 1 : NULL, argc, argv);
	}
	return '?';
}
