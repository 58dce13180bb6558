package standin

import (
	"cmp"
	"maps"
	"net/http"
	"strings"
)

func externalIDs(user, workspace, project string) map[string]string {
	ids := map[string]string{"user": user, "workspace": workspace, "project": project}
	maps.DeleteFunc(ids, func(_, value string) bool { return value == "" })
	return ids
}

func (m *MIOSA) shelves(sb *sandbox) []shelf {
	ids := externalIDs(sb.UserID, miosaOf(sb).Workspace, miosaOf(sb).Project)
	shelves := shelvesFor(sb.State, ids)
	switch sb.State {
	case StateDestroyed:
		return shelves
	case StateBroken: // shown unasked only under an external ID
		return append(shelves, shelvesFor("", ids)[1:]...)
	}
	return append(shelves, shelvesFor("", ids)...)
}

// matching gives a query's sandboxes, oldest first. Only rare queries scan.
func (m *MIOSA) matching(x *exchange) []*sandbox {
	ids := externalIDs(x.query("external_user_id"), x.query("external_workspace_id"), x.query("external_project_id"))
	state, destroyed := State(x.query("state")), m.switches.get().ListDestroyed
	errored := x.query("include_errored") == "true" || len(ids) > 0
	list := m.lookup(state, ids)
	if state == "" && (destroyed || errored && len(ids) == 0 && m.inState[StateBroken] > 0) {
		list = keep(m.all, func(sb *sandbox) bool {
			return cmp.Or(ids["user"], sb.UserID) == sb.UserID && cmp.Or(ids["workspace"], miosaOf(sb).Workspace) == miosaOf(sb).Workspace &&
				cmp.Or(ids["project"], miosaOf(sb).Project) == miosaOf(sb).Project &&
				(destroyed || sb.State != StateDestroyed) && (errored || sb.State != StateBroken)
		})
	}
	if template, search := x.query("template_id"), x.query("search"); template != "" || search != "" {
		list = keep(list, func(sb *sandbox) bool {
			return cmp.Or(template, sb.Template) == sb.Template && strings.Contains(sb.Name, search)
		})
	}
	return list
}

func (m *MIOSA) list(x *exchange) *refusal {
	switches := m.switches.get()
	page, limit := x.number("page", 1), x.number("limit", 50)
	if switches.Paging == PagingPageSize {
		limit = x.number("page_size", 20)
	}
	if page < 1 || limit < 1 {
		return refuse(http.StatusUnprocessableEntity, "", "page and its size must be positive")
	}
	limit = capped(min(limit, 100), switches.PageSize)

	m.mu.Lock()
	all, rows := m.matching(x), []object{}
	for _, sb := range window(all, (page-1)*limit, limit, true) {
		rows = append(rows, m.record(sb))
	}
	m.mu.Unlock()

	var body any = rows
	switch total := len(all); switches.Paging {
	case PagingMeta:
		body = object{"data": rows, "meta": object{
			"page": page, "limit": limit, "total": total, "total_pages": (total + limit - 1) / limit, "has_next_page": page*limit < total,
		}}
	case PagingPageSize:
		body = object{"data": rows, "page": object{"page": page, "page_size": limit, "total": total}}
	case PagingSandboxes:
		body = object{"sandboxes": rows}
	case PagingItems:
		body = object{"items": rows}
	}
	writeJSON(x.w, http.StatusOK, body)
	return nil
}
