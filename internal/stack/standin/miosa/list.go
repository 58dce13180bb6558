package miosa

import (
	"cmp"
	"maps"
	"net/http"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

func externalIDs(user, workspace, project string) map[string]string {
	ids := map[string]string{"user": user, "workspace": workspace, "project": project}
	maps.DeleteFunc(ids, func(_, value string) bool { return value == "" })
	return ids
}

func (m *Server) Lists(sb *sandbox) []cloud.ListKey {
	ids := externalIDs(sb.UserID, own(sb).Workspace, own(sb).Project)
	lists := cloud.ListsFor(sb.State, ids)
	switch sb.State {
	case standin.StateDestroyed:
		return lists
	case standin.StateBroken: // shown unasked only under an external ID
		return append(lists, cloud.ListsFor("", ids)[1:]...)
	}
	return append(lists, cloud.ListsFor("", ids)...)
}

// matching gives a query's sandboxes, oldest first. Only rare queries scan.
func (m *Server) matching(x *exchange) []*sandbox {
	ids := externalIDs(x.Query("external_user_id"), x.Query("external_workspace_id"), x.Query("external_project_id"))
	state, destroyed := standin.State(x.Query("state")), m.switches.Get().ListDestroyed
	errored := x.Query("include_errored") == "true" || len(ids) > 0
	list := m.Lookup(state, ids)
	if state == "" && (destroyed || errored && len(ids) == 0 && m.InState[standin.StateBroken] > 0) {
		list = loopback.Keep(m.All, func(sb *sandbox) bool {
			return cmp.Or(ids["user"], sb.UserID) == sb.UserID && cmp.Or(ids["workspace"], own(sb).Workspace) == own(sb).Workspace &&
				cmp.Or(ids["project"], own(sb).Project) == own(sb).Project &&
				(destroyed || sb.State != standin.StateDestroyed) && (errored || sb.State != standin.StateBroken)
		})
	}
	if template, search := x.Query("template_id"), x.Query("search"); template != "" || search != "" {
		list = loopback.Keep(list, func(sb *sandbox) bool {
			return cmp.Or(template, sb.Template) == sb.Template && strings.Contains(sb.Name, search)
		})
	}
	return list
}

func (m *Server) list(x *exchange) *refusal {
	switches := m.switches.Get()
	page, limit := x.Number("page", 1), x.Number("limit", 50)
	if switches.Paging == PagingPageSize {
		limit = x.Number("page_size", 20)
	}
	if page < 1 || limit < 1 {
		return cloud.Refuse(http.StatusUnprocessableEntity, "", "page and its size must be positive")
	}
	limit = cloud.Capped(min(limit, 100), switches.PageSize)

	m.Mu.Lock()
	all, rows := m.matching(x), []object{}
	for _, sb := range cloud.Window(all, (page-1)*limit, limit, true) {
		rows = append(rows, m.record(sb))
	}
	m.Mu.Unlock()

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
	loopback.WriteJSON(x.W, http.StatusOK, body)
	return nil
}
